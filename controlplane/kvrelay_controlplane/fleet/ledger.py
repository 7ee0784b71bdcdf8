"""What admitted requests ask of each instance: blocks to hold, and tokens to compute.

Only prompts are counted. An engine makes room for output tokens by preempting, but it cannot
preempt a pin or a load, so those are what must fit.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay.v1.types_pb2 import Engine
from kvrelay_controlplane.fleet.prefix_index import Promise


@dataclass(eq=False, slots=True)
class Claim:
    """One prompt's share of one instance."""

    instance_id: str
    tokens: int
    answers: bool
    """Whether the instance streams the answer, and does not just prefill."""
    blocks: int = 0
    owed: int = 0
    """The tokens that the instance has yet to compute."""
    promise: Promise | None = None


@dataclass(slots=True)
class Account:
    pool: int = 0
    """The engine's blocks, or 0 without one."""
    groups: tuple[tuple[int, float], ...] = ()
    """Each KV cache group's tokens per block, and the most blocks that it gives one request."""
    claims: set[Claim] = field(default_factory=set)
    blocks: int = 0
    owed: int = 0
    streams: int = 0

    def blocks_for(self, tokens: int) -> int:
        """Never more than the pool: the estimate may be high, and the engine is the judge."""
        blocks = 0
        for block_size, most in self.groups:
            needed = -(-tokens // block_size) or 1
            blocks += needed if needed < most else int(most)
        return blocks if blocks < self.pool else self.pool

    def has_room(self, tokens: int) -> bool:
        return self.blocks + self.blocks_for(tokens) <= self.pool


class Ledger:
    """An account is apart from its instance: requests outlive a stream that breaks and returns."""

    def __init__(self, on_change: Callable[[str], None]) -> None:
        self._on_change = on_change
        self._accounts: dict[str, Account] = {}
        self.relieved: dict[str, None] = {}
        """The instances that have gained room. Whoever acts on that clears it."""

    def __getitem__(self, instance_id: str) -> Account:
        return self._accounts.get(instance_id) or Account()

    def set_engine(self, instance_id: str, engine: Engine | None) -> None:
        account = self._open(instance_id)
        account.pool = engine.total_blocks if engine else 0
        account.groups = _groups(engine) if engine else ()
        for claim in account.claims:
            claim.blocks = account.blocks_for(claim.tokens)
        account.blocks = sum(claim.blocks for claim in account.claims)
        self._close_if_unused(instance_id, account)

    def claim(self, instance_id: str, tokens: int, *, answers: bool) -> Claim:
        account = self._open(instance_id)
        claim = Claim(instance_id, tokens, answers, account.blocks_for(tokens))
        account.claims.add(claim)
        account.blocks += claim.blocks
        account.streams += answers
        self._on_change(instance_id)
        return claim

    def correct(self, claim: Claim, tokens: int) -> None:
        if tokens != claim.tokens and (account := self._holding(claim)):
            growth = account.blocks_for(tokens) - claim.blocks
            claim.tokens = tokens
            claim.blocks += growth
            account.blocks += growth
            self._on_change(claim.instance_id)
            if growth < 0:
                self.relieved[claim.instance_id] = None

    def owe(self, claim: Claim, tokens: int) -> None:
        if tokens != claim.owed and (account := self._holding(claim)):
            account.owed += tokens - claim.owed
            claim.owed = tokens
            self._on_change(claim.instance_id)

    def drop(self, claim: Claim) -> None:
        if account := self._holding(claim):
            account.claims.remove(claim)
            account.blocks -= claim.blocks
            account.owed -= claim.owed
            account.streams -= claim.answers
            if claim.promise:
                claim.promise.withdraw()
            self.relieved[claim.instance_id] = None
            self._on_change(claim.instance_id)
            self._close_if_unused(claim.instance_id, account)

    def _open(self, instance_id: str) -> Account:
        return self._accounts.get(instance_id) or self._accounts.setdefault(instance_id, Account())

    def _holding(self, claim: Claim) -> Account | None:
        account = self._accounts.get(claim.instance_id)
        return account if account and claim in account.claims else None

    def _close_if_unused(self, instance_id: str, account: Account) -> None:
        if not account.pool and not account.claims:
            del self._accounts[instance_id]


def _groups(engine: Engine) -> tuple[tuple[int, float], ...]:
    """All groups draw on one pool. A window or a recurrent state needs only so many blocks."""
    groups = [(g.block_size or engine.block_size, g.max_blocks or math.inf) for g in engine.groups]
    return tuple(groups) or ((engine.block_size, math.inf),)
