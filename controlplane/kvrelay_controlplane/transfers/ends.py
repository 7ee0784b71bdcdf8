"""What the control plane knows of a transfer's two ends, from their engines' reports.

The source's end is a `Lease`, and the sink's is a `Load`. `transfer.py` explains these terms.
"""

from dataclasses import dataclass

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.connector_pb2 import ChunkAnnounced, LoadFinished
from kvrelay.v1.types_pb2 import Failure
from kvrelay_controlplane.planning.plan import Leg
from kvrelay_core.reasons import LIKE_A_CRASH

CHECK_CONNECTOR = "check that its engine runs the kvrelay connector"
_OK = 200


class Lease:
    """The source's end of a transfer: a prompt's blocks, pinned in one incarnation of an engine."""

    def __init__(self, lease_id: str, read_token: str, leg: Leg) -> None:
        self.id = lease_id
        self.read_token = read_token
        """The secret that a sink must show the source to read the blocks."""
        self.source = leg.instance
        self.pull_order_fields = self.source.pull_order_fields
        """The source engine's serialized `PullOrder` fields, as of the grant."""
        self.claim = leg.claim
        self.is_loan, self.alignment = leg.cached_only, leg.alignment
        self.tail_tokens, self.stripe = leg.tail_tokens, leg.stripe
        self.tokens: types.TokenCounts | None = None
        """Where the source got the prompt's KV from, once its connector has said."""
        self.expected_cached = leg.candidate.cached
        """How many tokens the planner expected the source to have cached."""
        self.prompt_tokens = 0
        """The prompt's length as the source announced it, or 0 until then. A source with windows
        or recurrent layers leaves out the last token, which the sink must compute."""
        self.end_token = 0
        """Where the last chunk will end. 0 until the first announcement, which fixes it."""
        self.digest = b""
        """The source's hash of the whole prompt, which the sink compares with its own."""
        self.chunks: dict[int, types.Chunk] = {}
        """The announced chunks, by their first token. They may come out of order."""
        self.step_tokens: dict[int, int] = {}
        """By a chunk's end, how many tokens its step computed over all of the source's requests."""
        self.announced = 0
        """`chunks` cover the prompt up to here without a gap."""
        self.is_fully_announced = False
        """Whether the last chunk and all before it have been announced."""
        self.computed = 0
        """The source is taken to have computed the prompt up to here. The rest is pending work."""
        self.leg_finished = False
        """Whether the gateway has reported the end of its HTTP request to the source."""
        self.leg_status = 0
        """The HTTP status in that report, or 0 if there is none."""
        self.put_off: Failure | None = None
        """A failure that is acted on only when that report comes: see `Tracker._puts_off`."""
        self.has_waited = False
        """Whether that wait has run out."""

    def announce(self, announcement: ChunkAnnounced) -> bool:
        """Keep a chunk and return True, unless it is a repeat or does not fit the prompt."""
        chunk, length = announcement.chunk, self.prompt_tokens or announcement.prompt_tokens
        start, end = chunk.start_token, chunk.end_token
        may_end_early = self.is_loan or self.tail_tokens or self.stripe
        last = self.end_token or (may_end_early and announcement.end_token) or length
        if not (self.announced <= start < end <= last <= length and start not in self.chunks):
            return False
        self.prompt_tokens, self.end_token = length, last
        self.digest = self.digest or announcement.prompt_digest
        self.chunks[start] = chunk
        cached = end if self.is_loan else min(self.expected_cached, end)
        self.computed = max(self.computed, start, cached)
        self.step_tokens[end] = announcement.step_tokens
        while self.announced in self.chunks:
            self.announced = self.chunks[self.announced].end_token
        self.is_fully_announced = self.announced >= self.end_token
        return True

    @property
    def pending_tokens(self) -> int:
        """What the source has yet to compute. The last stripe's lease also covers earlier ones."""
        done = max(self.computed, self.expected_cached) if self.stripe else self.computed
        return max(self.end_token - done, 0)

    def mark_computed(self, end_token: int) -> None:
        self.computed = max(self.computed, end_token)

    def count(self, tokens: types.TokenCounts) -> None:
        self.tokens = tokens

    def may_have_crashed(self, failure: Failure | None) -> bool:
        """Whether `failure` could mean that the source crashed or hung over this prompt."""
        computing = not self.is_loan and self.leg_status != _OK
        return computing and bool(failure and failure.reason in LIKE_A_CRASH)

    def put_off_until_leg_ends(self, failure: Failure) -> None:
        self.put_off = failure

    def stop_waiting(self) -> None:
        self.has_waited = True
        self.finish_leg(0)

    def finish_leg(self, status: int) -> None:
        self.leg_finished, self.leg_status = True, status
        if self.is_fully_announced:
            self.computed = self.end_token

    def time_out(self) -> Failure | None:
        """The source's leg succeeded a `silence_timeout` ago, so every chunk should be here."""
        if self.is_fully_announced:
            return None
        detail = f"{self.source.id} answered its leg without announcing the prompt's blocks"
        reason = types.FAILURE_REASON_PREFILL_FAILED
        return Failure(reason=reason, detail=f"{detail}: {CHECK_CONNECTOR}")


@dataclass(eq=False, slots=True)
class Load:
    """The sink's end of a transfer: one engine's request, waiting for its KV."""

    sink: str
    waiting: bool = False
    """Whether the request has reached the sink's scheduler. Pull orders are held until it has."""
    reserved: bool = False
    finished: bool = False
    tokens_cached: int = 0
    tokens_loaded: int = 0
    tokens_pulled: int = 0
    tokens_recomputed: int = 0
    held: int = 0
    """The sink has the prompt's KV up to here, from its own cache or from pulls."""
    progress: int = 0
    """The highest value so far of a counter in the sink's heartbeats, which rises during a pull."""
    began: float = float("inf")
    """The zero of the sink's timelines on our clock, from the report that was least delayed."""

    def wait(self, progress: int = 0) -> bool:
        """The sink is waiting for this load. Returns whether its progress counter has risen."""
        self.waiting = True
        if rose := progress > self.progress:
            self.progress = progress
        return rose

    def reserve(self, tokens_cached: int) -> None:
        self.reserved, self.tokens_cached = True, tokens_cached
        self.held = max(self.held, tokens_cached)

    def receive(self, start: int, end: int, began: float) -> None:
        """Count a chunk that has arrived. `began` is its report's estimate of `self.began`."""
        self.reserved, self.held = True, max(self.held, end)
        self.tokens_pulled = min(self.tokens_pulled + end - start, self.held)
        self.began = min(self.began, began)

    def finish(self, finished: LoadFinished, early_end: int | None) -> None:
        """Take the sink's final counts. `early_end` is the `end_token` of a partial transfer."""
        self.tokens_cached, self.tokens_pulled = finished.tokens_cached, finished.tokens_pulled
        self.tokens_loaded = finished.tokens_loaded
        self.tokens_recomputed, self.finished = finished.tokens_recomputed, True
        if early_end is not None:  # Until its first order, the sink expects the whole prompt.
            undelivered = early_end - self.tokens_cached - self.tokens_loaded - self.tokens_pulled
            self.tokens_recomputed = max(0, min(self.tokens_recomputed, undelivered))

    def assume_recomputed(self, end_token: int) -> None:
        """No final counts came, so the sink is taken to have computed all that it lacked."""
        self.tokens_recomputed = max(0, end_token - self.held)


class Arrival:
    """A copy of an arrived chunk's `ChunkTimeline`, since protobuf's fields are slow to read."""

    def __init__(self, timeline: types.ChunkTimeline) -> None:
        self.start_token, self.end_token = timeline.start_token, timeline.end_token
        self.compute_start_ms = timeline.compute_start_ms
        self.layer_computed_ms = timeline.layer_computed_ms[:]
        self.pull_start_ms = timeline.pull_start_ms
        self.layer_pulled_ms = timeline.layer_pulled_ms[:]
