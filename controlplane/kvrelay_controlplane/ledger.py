"""The blocks that admitted requests may come to hold, per instance.

Only prompts are counted. An engine makes room for output tokens by preempting, but it cannot
preempt a pin or a load, so those are what must fit.
"""

from dataclasses import dataclass, field

from kvrelay.v1.types_pb2 import Engine


@dataclass(eq=False, slots=True)
class Claim:
    """One prompt's share of one pool."""

    instance_id: str
    tokens: int


@dataclass(slots=True)
class Account:
    engine: Engine | None = None
    claims: set[Claim] = field(default_factory=set)
    blocks: int = 0

    def blocks_for(self, tokens: int) -> int:
        """Never more than the pool: the estimate may be high, and the engine is the judge."""
        if self.engine is None:
            return 0
        return min(max(1, -(-tokens // self.engine.block_size)), self.engine.total_blocks)

    def has_room(self, tokens: int) -> bool:
        pool = self.engine.total_blocks if self.engine else 0
        return self.blocks + self.blocks_for(tokens) <= pool


class Ledger:
    """An account is apart from its instance: requests outlive a stream that breaks and returns."""

    def __init__(self) -> None:
        self._accounts: dict[str, Account] = {}
        self._relieved: dict[str, None] = {}

    def __getitem__(self, instance_id: str) -> Account:
        return self._accounts.get(instance_id) or Account()

    def set_engine(self, instance_id: str, engine: Engine | None) -> None:
        account = self._accounts.setdefault(instance_id, Account())
        account.engine = engine
        account.blocks = sum(account.blocks_for(claim.tokens) for claim in account.claims)
        self._close_if_unused(instance_id)

    def claim(self, instance_id: str, tokens: int) -> Claim:
        claim = Claim(instance_id, tokens)
        account = self._accounts.setdefault(instance_id, Account())
        account.claims.add(claim)
        account.blocks += account.blocks_for(tokens)
        return claim

    def correct(self, claim: Claim, tokens: int) -> None:
        account = self[claim.instance_id]
        if claim in account.claims:
            growth = account.blocks_for(tokens) - account.blocks_for(claim.tokens)
            account.blocks += growth
            claim.tokens = tokens
            if growth < 0:
                self._relieved[claim.instance_id] = None

    def drop(self, claim: Claim) -> None:
        account = self[claim.instance_id]
        if claim in account.claims:
            account.claims.remove(claim)
            account.blocks -= account.blocks_for(claim.tokens)
            self._relieved[claim.instance_id] = None
            self._close_if_unused(claim.instance_id)

    def take_relieved(self) -> list[str]:
        """The instances whose load has fallen since the last call."""
        relieved, self._relieved = self._relieved, {}
        return list(relieved)

    def _close_if_unused(self, instance_id: str) -> None:
        account = self._accounts[instance_id]
        if account.engine is None and not account.claims:
            del self._accounts[instance_id]
