"""The state machine of a transfer. Every change to one happens here, or to its ends in `ends.py`.

Terms
-----

A *transfer* moves the KV of one prompt, up to its `end_token`, from one engine to another. The
engine that computes the KV is the *source*, and the engine that pulls it is the *sink*.

In a *loan*, the source computes nothing: it announces what it has cached as one chunk, which fixes
the `end_token`, and the sink computes the rest. A loan only saves time, so it has one attempt, and
its failure never fails a client's request. Its sink may be the source of the request's next
transfer.

A source may also compute only the prompt's *head*. As in a loan, its first announcement then fixes
the `end_token`, the sink computes the rest, and there is one attempt.

A striped prompt has a transfer for each *stripe*. Every stripe but the last goes to the engine of
the next, and is like a head. The last stripe's transfer takes the whole prompt to the engine that
answers. If any of them fails, the others are cancelled, and that last one is retried unstriped.

The source's end is a `Lease`. Each step of the source computes a *chunk* of the prompt. Before the
step runs, the source pins the chunk's blocks and *announces* them to the control plane.

The sink's end is a `Load`. The control plane passes each announced chunk on to the sink in a *pull
order*. The sink *reserves* blocks once, and then reports each chunk as it *arrives*.

An `Attempt` joins one lease to one load. A *retry* begins a new attempt in which one end is
replaced. The end that stays keeps what it has: a lease its chunks, and a load its tokens.

States
------

A live transfer is always waiting for somebody, and its `State` says for whom and for what. That
lets each wait have a fitting deadline: an engine's queue may take minutes, but a pull that has
moved nothing for seconds is stuck. While all goes well, a transfer goes round three *active*
states, once for each chunk:

        PAIRED ------------------> ANNOUNCED ---------------------> PULLING
          ^    a chunk is announced          blocks are reserved       |
          +------------------------------------------------------------+
                          all that was announced has arrived

A state whose wait is already over is passed straight through, so later chunks skip ANNOUNCED. After
the last chunk the transfer stays in PULLING until the sink reports that its load has finished.

A transfer can leave any active state in four ways:

    event      next state  when
    RETRIED    PAIRED      Its attempt failed, and another source or sink takes over.
    SINK_LOST  ORPHANED    Its sink is gone. The lease is kept for a moment, since the gateway may
                           ask for another sink. If it does, that is a retry too.
    CLOSED     CLOSING     Nothing more will be pulled, because no attempt is left or the request
                           has been answered. The lease is released, and the transfer waits only
                           for the sink's count of the tokens that it pulled and recomputed.
    ENDED      OVER        Its outcome is known. ORPHANED and CLOSING end this way too.

`RULES` holds all of these moves and each state's timeout, and any other move raises KeyError.
Progress restarts a timeout, and `Transfer.time_out` says what follows when one runs out.

Counters
--------

These are positions in the prompt, in tokens:

    0 <= attempt.ordered <= lease.announced <= lease.end_token <= lease.prompt_tokens
    0 <= lease.computed <= lease.end_token
    each arrival's end <= its attempt's `ordered`, and <= load.held

None of them ever falls. A retry starts from zero with a new `Attempt` and a new `Lease` or `Load`.
`load.held` can be ahead of the lease, since the sink may have had more of the prompt cached or have
pulled it under an earlier attempt.

Who calls what
--------------

`Reports` checks that a message comes from the holder of the lease or the load, and passes it to a
method of the transfer or of that end. `Tracker` decides what needs the rest of the cluster, such as
whether another source can be had, and sends the messages that a change calls for. Neither assigns
to anything of a transfer.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.connector_pb2 import ChunkArrived, LoadFinished
from kvrelay.v1.types_pb2 import Failure
from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.base.policy import Policy
from kvrelay_controlplane.fleet.links import Link
from kvrelay_controlplane.planning.plan import Leg
from kvrelay_controlplane.planning.request import Request
from kvrelay_controlplane.transfers.ends import CHECK_CONNECTOR, Arrival, Lease, Load

ORPHAN_GRACE = 0.5
"""How many seconds a transfer stays ORPHANED. It is short, since the source's pins must be freed
within one second of the sink's crash."""
_MAX_BYTES = 2**63


class State(IntEnum):
    PAIRED = auto()
    ANNOUNCED = auto()
    PULLING = auto()
    ORPHANED = auto()
    CLOSING = auto()
    OVER = auto()


class Event(IntEnum):
    WAIT_OVER = auto()
    RETRIED = auto()
    SINK_LOST = auto()
    CLOSED = auto()
    ENDED = auto()


@dataclass(frozen=True, slots=True)
class Rule:
    """One row of the state table."""

    shown_as: types.TransferState.ValueType
    """What the admin API calls a transfer in this state."""
    timeout: Callable[[Policy], float]
    """The most seconds that a transfer may spend in this state without progress."""
    moves: Mapping[Event, State]
    wait_is_over: Callable[["Transfer"], bool] = lambda _: False


_ACTIVE = (State.PAIRED, State.ANNOUNCED, State.PULLING)
_FROM_ANY_ACTIVE = {
    Event.RETRIED: State.PAIRED,
    Event.SINK_LOST: State.ORPHANED,
    Event.CLOSED: State.CLOSING,
    Event.ENDED: State.OVER,
}

RULES: Mapping[State, Rule] = {
    State.PAIRED: Rule(
        shown_as=types.TRANSFER_STATE_PAIRED,
        timeout=lambda policy: policy.queue_timeout,
        wait_is_over=lambda transfer: transfer.attempt.can_pull,
        moves={Event.WAIT_OVER: State.ANNOUNCED, **_FROM_ANY_ACTIVE},
    ),
    State.ANNOUNCED: Rule(
        shown_as=types.TRANSFER_STATE_ANNOUNCED,
        timeout=lambda policy: policy.queue_timeout,
        wait_is_over=lambda transfer: transfer.load.reserved,
        moves={Event.WAIT_OVER: State.PULLING, **_FROM_ANY_ACTIVE},
    ),
    State.PULLING: Rule(
        shown_as=types.TRANSFER_STATE_PULLING,
        timeout=lambda policy: policy.stall_timeout,
        wait_is_over=lambda transfer: not transfer.attempt.can_pull,
        moves={Event.WAIT_OVER: State.PAIRED, **_FROM_ANY_ACTIVE},
    ),
    State.ORPHANED: Rule(
        shown_as=types.TRANSFER_STATE_ORPHANED,
        timeout=lambda _: ORPHAN_GRACE,
        moves={Event.RETRIED: State.PAIRED, Event.ENDED: State.OVER},
    ),
    State.CLOSING: Rule(
        shown_as=types.TRANSFER_STATE_PULLING,
        timeout=lambda policy: policy.stall_timeout,
        moves={Event.ENDED: State.OVER},
    ),
    State.OVER: Rule(shown_as=types.TRANSFER_STATE_UNSPECIFIED, timeout=lambda _: 0, moves={}),
}


class Outcome(NamedTuple):
    """What follows from a timeout, or from the end of a load."""

    ends_as: types.TransferState.ValueType | None
    """The transfer's final state, or None if only its current attempt has failed."""
    failure: Failure | None = None
    retry: bool = True
    """Whether another source could help after a failed attempt."""


class Attempt:
    """One try at a transfer, between one lease and one load."""

    def __init__(
        self, transfer: "Transfer", lease: Lease, load: Load, sink: Leg, context: Context
    ) -> None:
        self.number = len(transfer.attempts) + 1
        self.began = context.now if transfer.attempts else transfer.began
        self.lease, self.load = lease, load
        self.link = Link(lease.source.id, load.sink)
        self.transport, self.choice, self.forecast = sink.transport, sink.choice, sink.forecast
        self.overlap = context.policy.overlap
        """The policy's value when the attempt began. So is `checksum`, unless a trial sets it."""
        trial = transfer.request.trial
        self.checksum = context.policy.checksum or bool(trial and trial.checksum)
        self.ordered = 0
        """Its pull orders have covered the prompt up to here."""
        self.arrivals: dict[int, Arrival] = {}
        """The chunks that arrived under this attempt, by their first token."""
        self.failure: Failure | None = None

    @property
    def can_pull(self) -> bool:
        """Whether the sink has something to read, or has all of it and only needs to finish."""
        reads_early = self.overlap != types.OVERLAP_NONE
        lease = self.lease
        return lease.is_fully_announced or (reads_early and lease.announced > self.load.held)

    @property
    def has_delivered(self) -> bool:
        return self.lease.is_fully_announced and self.load.held >= self.lease.end_token

    def order_chunks(self) -> list[types.Chunk]:
        """Take the chunks for the next pull order: all that are announced and not yet ordered."""
        lease, chunks = self.lease, []
        while self.load.waiting and self.ordered < lease.announced:
            chunks.append(chunk := lease.chunks[self.ordered])
            self.ordered = chunk.end_token
        return chunks

    def fail(self, failure: Failure) -> bool:
        """Keep the attempt's first failure, and return whether this is the first."""
        if first := self.failure is None:
            self.failure = failure
        return first


class Transfer:
    """One prompt's KV on its way from a source to a sink, over one attempt or more."""

    attempt: Attempt
    """The latest attempt. `lease` and `load` are its two ends."""
    lease: Lease
    load: Load

    def __init__(
        self, context: Context, id: str, order: int, request: Request, source: Leg, age: float
    ) -> None:
        self.id = id
        self.order = order
        """Its place among all transfers. A later one has a higher number."""
        self.request = request
        self.began = context.now - age
        """When it was opened. `age` is 0 unless an earlier leader did that."""
        self.start_time = context.wall_time(self.began)
        """`began`, in seconds since 1970."""
        self.queued = max(0.0, self.began - request.asked)
        """The seconds for which its request waited for admission."""
        self.prompt_tokens = request.prompt_tokens
        """The prompt's length: the gateway's estimate at first, and then an engine's count."""
        self.end_token = source.end_token
        """The transfer fills the sink's prefix up to here. It is at most `prompt_tokens`."""
        self.is_loan, self._saves = source.cached_only, source.saves
        self.stripe = None if self.is_loan else source.stripe
        """The stripe that its first attempt's source computes."""
        self.feeds_stripe = bool(self.stripe and not self.stripe.is_last)
        self.is_partial = self.is_loan or self.feeds_stripe or bool(source.tail_tokens)
        """Whether it is meant to end before the prompt does."""
        self.previous_id = request.transfers[-1] if request.transfers else ""
        """The transfer that fills the first attempt's source, if there is one."""
        self.earlier_stripes: list[Transfer] = []
        """If it is a last stripe's transfer, those of the others, including any that are over."""
        self.attempts: list[Attempt] = []
        self.state = State.PAIRED
        self.rule, self.is_active = RULES[self.state], True
        """Both follow from `state`. They are stored because nearly every report reads them."""
        self.bytes_pulled = 0
        self.exposed_ms = self.sink_wait_ms = 0.0

    @property
    def is_striped(self) -> bool:
        """Whether it is a last stripe's transfer, and has not been retried with another source."""
        return bool(self.earlier_stripes) and self.lease.stripe is not None

    def follow_stripes(self, earlier: list["Transfer"]) -> None:
        self.earlier_stripes = earlier

    def move(self, event: Event) -> None:
        state = self.state = self.rule.moves[event]
        self.rule, self.is_active = RULES[state], state in _ACTIVE

    def begin_attempt(self, lease: Lease, load: Load, sink: Leg, context: Context) -> None:
        """Begin the first attempt, or a retry."""
        if self.attempts:
            self.move(Event.RETRIED)
        self.attempt, self.lease, self.load = Attempt(self, lease, load, sink, context), lease, load
        self.attempts.append(self.attempt)
        self.advance()

    def advance(self) -> bool:
        """Pass through each state whose wait is over, and return whether the state has changed.

        This cannot go round for ever, since the waits of PAIRED and PULLING are never both over.
        """
        before = self.state
        while self.rule.wait_is_over(self):
            self.move(Event.WAIT_OVER)
        return self.state is not before

    def timeout(self, policy: Policy) -> float:
        """A lender announces at once, so it is given little longer than its loan would save."""
        timeout = self.rule.timeout(policy)
        if self.is_loan and self.state is State.PAIRED:
            return min(timeout, policy.silence_timeout + self._saves)
        return timeout

    def time_out(self, policy: Policy) -> Outcome:
        """Say what follows now that the current state's timeout has run out."""
        (source, sink), failed_with = self.attempt.link, self.attempt.failure
        waited = f"{self.timeout(policy):g} s"
        timed_out, stalled = types.FAILURE_REASON_QUEUE_TIMEOUT, types.FAILURE_REASON_STALLED
        match self.state:
            case State.PAIRED:
                detail = f"{source} announced nothing for {waited}"
                return Outcome(None, Failure(reason=timed_out, detail=detail))
            case State.ANNOUNCED:
                detail = f"{sink} reserved no blocks in {waited}"
                return Outcome(None, Failure(reason=timed_out, detail=detail), retry=False)
            case State.PULLING:
                detail = f"nothing moved from {source} to {sink} for {waited}"
                return Outcome(None, Failure(reason=stalled, detail=detail))
            case State.ORPHANED:
                return Outcome(types.TRANSFER_STATE_FAILED, failed_with)
            case State.CLOSING if self.attempt.has_delivered:
                return Outcome(types.TRANSFER_STATE_COMPLETED)
            case _:
                self.load.assume_recomputed(self.end_token)
                detail = f"{sink} answered without accounting for its load: {CHECK_CONNECTOR}"
                failure = Failure(reason=types.FAILURE_REASON_INTERNAL, detail=detail)
                return Outcome(types.TRANSFER_STATE_RECOMPUTED, failed_with or failure)

    def set_length(self, prompt_tokens: int) -> None:
        """Take an engine's count of the prompt. The end of a partial transfer stays an estimate
        until it is announced, and is only scaled to match."""
        scaled = self.end_token * prompt_tokens // (self.prompt_tokens or 1)
        end_token = (self.lease.end_token or scaled) if self.is_partial else prompt_tokens
        self.end_token = min(end_token, prompt_tokens)
        self.prompt_tokens = prompt_tokens

    def miss(self) -> None:
        """The lender has nothing cached, so the loan covers no tokens."""
        self.end_token = 0

    def arrive(self, arrived: ChunkArrived, arrival: Arrival, now: float) -> Attempt | None:
        """Count a chunk and return its attempt, unless it is a repeat or was never ordered.

        The sink keeps a chunk whose attempt has failed since, so such a chunk counts too.
        """
        if not 1 <= arrived.attempt <= len(self.attempts):
            return None
        attempt, load = self.attempts[arrived.attempt - 1], self.load
        start, end = arrival.start_token, arrival.end_token
        is_new = attempt.load is load and start not in attempt.arrivals
        if not (is_new and start < end <= attempt.ordered):
            return None
        attempt.arrivals[start] = arrival
        attempt.lease.mark_computed(end)
        load.receive(start, end, began=now - arrived.elapsed_ms / 1000)
        self.bytes_pulled = min(self.bytes_pulled + arrived.bytes_pulled, _MAX_BYTES)
        if arrived.HasField("exposed_ms"):
            # A full sink begins to pull late, which is no fault of the link.
            began = min(each.pull_start_ms for each in attempt.arrivals.values())
            whole = max(0.0, arrived.exposed_ms)
            late = began - max(arrival.layer_computed_ms, default=began)
            self.sink_wait_ms = min(max(0.0, late), whole)
            self.exposed_ms = whole - self.sink_wait_ms
        return attempt

    def finish_load(self, finished: LoadFinished, failure: Failure | None) -> Outcome:
        """Take the sink's final counts. `failure` is the one that the sink reports, if any."""
        self.load.finish(finished, self.end_token if self.is_partial else None)
        if failure and failure.reason == types.FAILURE_REASON_REQUEST_ENDED:
            return Outcome(types.TRANSFER_STATE_CANCELLED, failure)
        if not (failure or finished.tokens_recomputed):
            return Outcome(types.TRANSFER_STATE_COMPLETED)
        detail = f"{self.load.sink} was told to stop waiting, and not by this control plane"
        unasked = Failure(reason=types.FAILURE_REASON_CONTROL_PLANE_LOST, detail=detail)
        return Outcome(types.TRANSFER_STATE_RECOMPUTED, self.attempt.failure or failure or unasked)
