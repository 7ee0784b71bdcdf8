"""What admitted requests ask of each instance: blocks to hold, and tokens to compute.

Only prompts are counted. An engine makes room for output tokens by preempting, but it cannot
preempt a pin or a load, so those are what must fit.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from kvrelay.v1.types_pb2 import Engine
from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.fleet.prefix_index import Promise


@dataclass(eq=False, slots=True)
class Claim:
    """The room and the work that one leg of a request takes on its instance."""

    instance_id: str
    end_token: int
    """The leg holds the prompt's KV up to here. That is the end of its transfer for a source, and
    the prompt's length for the leg that answers."""
    answers: bool
    """Whether the instance streams the answer, and does not just prefill."""
    blocks: int = 0
    pending_tokens: int = 0
    """The prompt tokens that the instance has yet to compute for this leg."""
    pending_pairs: int = 0
    """The sum of those tokens' positions in the prompt. The deeper a token, the more it costs."""
    request_id: str = ""
    """Set if the instance reports its progress on the leg."""
    promise: Promise | None = None
    """Makes the prompt count as cached on the instance for as long as the claim lasts."""
    suspect: bool = False
    """Whether an engine has been lost while it worked on the leg's request."""


@dataclass(slots=True)
class Account:
    """One instance's block pool, and the claims on it. Only the `Ledger` writes an account."""

    total_blocks: int = 0
    """The size of the engine's block pool, or 0 while the instance has no engine."""
    groups: tuple[tuple[int, float], ...] = ()
    """Each KV cache group's tokens per block, and the most blocks that it gives one request."""
    claims: set[Claim] = field(default_factory=set)
    blocks: int = 0
    """The sum over `claims`. It can exceed `total_blocks` once a low estimate is corrected."""
    pending_tokens: int = 0
    pending_pairs: int = 0
    """Both are sums over `claims`."""
    streams: int = 0
    """How many of `claims` answer a client."""
    streaming: dict[Claim, float] = field(default_factory=dict)
    """Those that have given their first token, with the time of that, the earliest first."""
    last_due: float = 0.0
    """By when all the others were forecast to."""
    progressed: float = 0.0
    """When `pending_tokens` was last known to be exact. The engine has worked on since."""
    followed: dict[str, Claim] = field(default_factory=dict)
    """By request id, the claims whose progress the instance has yet to report in full."""
    suspects: int = 0
    """How many of `claims` are suspect."""

    def blocks_for(self, tokens: int) -> int:
        """Capped at the whole pool, since `tokens` may be an overestimate that would never fit.

        If the prompt really is too long, the engine refuses it.
        """
        blocks = 0
        for block_size, most in self.groups:
            needed = -(-tokens // block_size) or 1
            blocks += needed if needed < most else int(most)
        return blocks if blocks < self.total_blocks else self.total_blocks

    def has_room(self, tokens: int) -> bool:
        """An instance without claims has room for any one prompt."""
        return not self.blocks or self.blocks + self.blocks_for(tokens) <= self.total_blocks


class Ledger:
    """Every instance's account, by id.

    An account is not part of its `Instance`, because requests keep running while a sidecar's stream
    breaks and the sidecar joins again. Changes to a claim that has been dropped are ignored.
    """

    def __init__(self, context: Context, on_change: Callable[[str], None]) -> None:
        self._context = context
        self._on_change = on_change
        self._accounts: dict[str, Account] = {}
        self.gained_room: dict[str, None] = {}
        """An ordered set of the instances whose claims have shrunk. `Cluster` empties it at the end
        of each event, when it admits waiting requests and completes drains."""

    def __getitem__(self, instance_id: str) -> Account:
        return self._accounts.get(instance_id) or Account()

    def set_engine(self, instance_id: str, engine: Engine | None) -> None:
        account = self._open(instance_id)
        account.total_blocks = engine.total_blocks if engine else 0
        account.groups = _groups(engine) if engine else ()
        for claim in account.claims:
            claim.blocks = account.blocks_for(claim.end_token)
        account.blocks = sum(claim.blocks for claim in account.claims)
        self._close_if_unused(instance_id, account)

    def claim(
        self, instance_id: str, end_token: int, *, answers: bool, promise: Promise | None = None
    ) -> Claim:
        account = self._open(instance_id)
        blocks = account.blocks_for(end_token)
        claim = Claim(instance_id, end_token, answers, blocks, promise=promise)
        account.claims.add(claim)
        account.blocks += claim.blocks
        account.streams += answers
        self._on_change(instance_id)
        return claim

    def suspect(self, claim: Claim) -> None:
        if not claim.suspect and (account := self._holding(claim)):
            claim.suspect = True
            account.suspects += 1

    def resize(self, claim: Claim, end_token: int) -> None:
        """Replace the gateway's estimate with an engine's count of tokens."""
        if end_token != claim.end_token and (account := self._holding(claim)):
            growth = account.blocks_for(end_token) - claim.blocks
            claim.end_token = end_token
            claim.blocks += growth
            account.blocks += growth
            self._on_change(claim.instance_id)
            if growth < 0:
                self.gained_room[claim.instance_id] = None

    def set_pending(self, claim: Claim, tokens: int) -> None:
        if tokens != claim.pending_tokens and (account := self._holding(claim)):
            if tokens < claim.pending_tokens or not account.pending_tokens:
                account.progressed = self._context.now
            account.pending_tokens += tokens - claim.pending_tokens
            pairs = tokens * max(0, claim.end_token - tokens // 2)
            account.pending_pairs += pairs - claim.pending_pairs
            claim.pending_tokens, claim.pending_pairs = tokens, pairs
            self._on_change(claim.instance_id)

    def expect_stream(self, claim: Claim, due: float, request_id: str) -> None:
        """`request_id` is that under which the instance will report its progress, if it will."""
        if account := self._holding(claim):
            account.last_due = max(account.last_due, due)
            if request_id:
                claim.request_id, account.followed[request_id] = request_id, claim

    def note_progress(self, instance_id: str, tokens_left: Mapping[str, int]) -> None:
        followed = self[instance_id].followed
        for request_id in sorted(followed.keys() & tokens_left):
            if left := tokens_left[request_id]:
                self.set_pending(followed[request_id], left)
            else:
                self.begin_stream(followed[request_id])

    def begin_stream(self, claim: Claim) -> None:
        self.set_pending(claim, 0)
        if account := self._holding(claim):
            account.streaming.setdefault(claim, self._context.now)
            account.followed.pop(claim.request_id, None)

    def drop(self, claim: Claim) -> None:
        if account := self._holding(claim):
            account.claims.remove(claim)
            account.blocks -= claim.blocks
            account.pending_tokens -= claim.pending_tokens
            account.streams -= claim.answers
            account.pending_pairs -= claim.pending_pairs
            account.streaming.pop(claim, None)
            account.followed.pop(claim.request_id, None)
            account.suspects -= claim.suspect
            if claim.promise:
                claim.promise.withdraw()
            self.gained_room[claim.instance_id] = None
            self._on_change(claim.instance_id)
            self._close_if_unused(claim.instance_id, account)

    def _open(self, instance_id: str) -> Account:
        return self._accounts.get(instance_id) or self._accounts.setdefault(instance_id, Account())

    def _holding(self, claim: Claim) -> Account | None:
        account = self._accounts.get(claim.instance_id)
        return account if account and claim in account.claims else None

    def _close_if_unused(self, instance_id: str, account: Account) -> None:
        if not account.total_blocks and not account.claims:
            del self._accounts[instance_id]


def _groups(engine: Engine) -> tuple[tuple[int, float], ...]:
    """All groups draw on one pool. A window or a recurrent state needs only so many blocks."""
    groups = [(g.block_size or engine.block_size, g.max_blocks or math.inf) for g in engine.groups]
    return tuple(groups) or ((engine.block_size, math.inf),)
