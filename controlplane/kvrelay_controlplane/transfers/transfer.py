"""A transfer's life.

A live transfer is always waiting for somebody, and its phase says for whom and for what. While
all goes well it runs round one loop: the prefill engine owes a chunk (PAIRED), the decode engine
owes blocks to put it in (ANNOUNCED), and then its arrival (PULLING), after which the next chunk is
owed. A phase whose debt is already paid is passed straight through. Knowing whose turn it is lets
each wait have a fitting deadline: an engine's queue may take minutes, but a pull that has moved
nothing for seconds is stuck. Progress starts the deadline again.

There are two ways off the loop short of the end. If the decode instance is lost, the transfer is
ORPHANED: the lease is kept for a moment, in case the gateway asks for another decode instance.
If there is nothing more to pull, because no attempt is left or because the request has been
answered, it is CLOSING: the lease is gone and only the decode engine's account of what it pulled
and recomputed is still owed.

A retry is not a phase. It replaces one end of the transfer and starts the loop again. The end
that stays keeps what it has: the `Lease` its chunks, or the `Load` the tokens that arrived.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Self

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.admin_pb2 import Forecast
from kvrelay.v1.connector_pb2 import ChunkAnnounced, ChunkArrived
from kvrelay_controlplane.base.policy import Policy
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Claim
from kvrelay_controlplane.fleet.links import Link
from kvrelay_controlplane.planning.request import Request

ORPHAN_GRACE = 0.5
"""Seconds. Short enough that a crashed decode instance frees its pins within one."""


class State(IntEnum):
    PAIRED = auto()
    ANNOUNCED = auto()
    PULLING = auto()
    ORPHANED = auto()
    CLOSING = auto()
    OVER = auto()


class Event(IntEnum):
    PAID = auto()
    RETRIED = auto()
    DECODE_LOST = auto()
    CLOSED = auto()
    ENDED = auto()


@dataclass(frozen=True, slots=True)
class Rule:
    shown_as: types.TransferState.ValueType
    patience: Callable[[Policy], float]
    moves: Mapping[Event, State]
    is_paid: Callable[["Transfer"], bool] = lambda _: False


_THE_LOOP = (State.PAIRED, State.ANNOUNCED, State.PULLING)
_OFF_THE_LOOP = {
    Event.RETRIED: State.PAIRED,
    Event.DECODE_LOST: State.ORPHANED,
    Event.CLOSED: State.CLOSING,
    Event.ENDED: State.OVER,
}

LIFE: Mapping[State, Rule] = {
    State.PAIRED: Rule(
        shown_as=types.TRANSFER_STATE_PAIRED,
        patience=lambda policy: policy.queue_timeout,
        is_paid=lambda transfer: transfer.attempt.can_pull,
        moves={Event.PAID: State.ANNOUNCED, **_OFF_THE_LOOP},
    ),
    State.ANNOUNCED: Rule(
        shown_as=types.TRANSFER_STATE_ANNOUNCED,
        patience=lambda policy: policy.queue_timeout,
        is_paid=lambda transfer: transfer.load.reserved,
        moves={Event.PAID: State.PULLING, **_OFF_THE_LOOP},
    ),
    State.PULLING: Rule(
        shown_as=types.TRANSFER_STATE_PULLING,
        patience=lambda policy: policy.stall_timeout,
        is_paid=lambda transfer: not transfer.attempt.can_pull,
        moves={Event.PAID: State.PAIRED, **_OFF_THE_LOOP},
    ),
    State.ORPHANED: Rule(
        shown_as=types.TRANSFER_STATE_ORPHANED,
        patience=lambda _: ORPHAN_GRACE,
        moves={Event.RETRIED: State.PAIRED, Event.ENDED: State.OVER},
    ),
    State.CLOSING: Rule(
        shown_as=types.TRANSFER_STATE_PULLING,
        patience=lambda policy: policy.stall_timeout,
        moves={Event.ENDED: State.OVER},
    ),
}


@dataclass(eq=False, slots=True)
class Lease:
    """The prefill end: a prompt's blocks, pinned in one life of one engine."""

    id: str
    read_token: str = field(repr=False)
    prefill: str
    instance: Instance
    source: bytes
    """The instance's at the time."""
    claim: Claim
    expected_cached: int
    prompt_tokens: int = 0
    digest: bytes = b""
    chunks: dict[int, types.Chunk] = field(default_factory=dict)
    """By first token."""
    step_tokens: dict[int, int] = field(default_factory=dict)
    """What each chunk's step computes, by the chunk's end."""
    announced: int = 0
    """The tokens that the chunks cover without a gap."""
    computed: int = 0
    leg_over: bool = False

    @property
    def is_whole(self) -> bool:
        return 0 < self.prompt_tokens <= self.announced

    def add(self, announcement: ChunkAnnounced) -> bool:
        """Keep a chunk, unless it is a repeat or does not fit the prompt."""
        chunk, length = announcement.chunk, self.prompt_tokens or announcement.prompt_tokens
        start, end = chunk.start_token, chunk.end_token
        if not (self.announced <= start < end <= length and start not in self.chunks):
            return False
        self.prompt_tokens, self.digest = length, self.digest or announcement.prompt_digest
        self.chunks[start] = chunk
        self.computed = max(self.computed, start, min(self.expected_cached, end))
        # An older connector does not say, and any part of its first chunk may have been cached.
        self.step_tokens[end] = announcement.step_tokens or (end - start if start else 0)
        while self.announced in self.chunks:
            self.announced = self.chunks[self.announced].end_token
        return True


@dataclass(eq=False, slots=True)
class Load:
    """The decode end: one engine's request, waiting for its KV."""

    decode: str
    waiting: bool = False
    reserved: bool = False
    tokens_cached: int = 0
    tokens_pulled: int = 0
    tokens_recomputed: int = 0
    held: int = 0
    """The prefix that the engine has, cached or pulled."""
    progress: int = 0
    began: float = float("inf")
    """The origin of its timelines on our clock, from the report that was least delayed."""


@dataclass(slots=True)
class Arrival:
    """A `ChunkTimeline`, read out of its message once."""

    start_token: int
    end_token: int
    compute_start_ms: float
    layer_computed_ms: list[float]
    pull_start_ms: float
    layer_pulled_ms: list[float]

    @classmethod
    def of(cls, arrived: ChunkArrived) -> Self:
        timeline = arrived.timeline
        return cls(
            timeline.start_token,
            timeline.end_token,
            timeline.compute_start_ms,
            timeline.layer_computed_ms[:],
            timeline.pull_start_ms,
            timeline.layer_pulled_ms[:],
        )


@dataclass(eq=False, slots=True)
class Attempt:
    number: int
    lease: Lease
    load: Load
    link: Link
    choice: str
    forecast: Forecast | None
    began: float
    overlap: types.Overlap.ValueType
    checksum: bool
    transport: str
    ordered: int = 0
    """The tokens that its pull orders have covered."""
    arrivals: dict[int, Arrival] = field(default_factory=dict)
    """By first token."""
    failure: types.Failure | None = None

    @property
    def can_pull(self) -> bool:
        """Whether the decode engine has something to read, or else a load to finish."""
        reads_early = self.overlap != types.OVERLAP_NONE
        return self.lease.is_whole or (reads_early and self.lease.announced > self.load.held)

    @property
    def has_delivered(self) -> bool:
        return self.lease.is_whole and self.load.held >= self.lease.prompt_tokens


@dataclass(eq=False, slots=True)
class Transfer:
    id: str
    order: int
    """Later transfers have higher ones."""
    request: Request
    began: float
    start_time: float
    """`began`, in seconds since 1970."""
    queued: float
    prompt_tokens: int
    attempts: list[Attempt] = field(default_factory=list)
    phase: State = State.PAIRED
    bytes_pulled: int = 0
    exposed_ms: float = 0.0
    gateway_told: bool = False

    # The latest attempt, and its ends.
    attempt: Attempt = field(init=False)
    lease: Lease = field(init=False)
    load: Load = field(init=False)

    def begin(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)
        self.attempt, self.lease, self.load = attempt, attempt.lease, attempt.load

    @property
    def on_the_loop(self) -> bool:
        return self.phase in _THE_LOOP

    def move(self, event: Event) -> None:
        self.phase = LIFE[self.phase].moves[event]

    def pass_paid_phases(self) -> None:
        # This ends, since PAIRED and PULLING are never both paid.
        while LIFE[self.phase].is_paid(self):
            self.move(Event.PAID)
