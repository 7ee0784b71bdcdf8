"""Decides where one request runs, from what the control plane says about it.

A request has one leg that answers the client, and a *source leg* for each of its transfers, which
computes or lends the KV that is pulled. `Placement` does no I/O: events and the time go in, and
effects come out, which `legs.py` carries out.

A message takes effect when it arrives, not when the request's task next runs. So a PrefillLeg or a
TransferEnded right behind its Pairing is never applied before that Pairing.
"""

import math
from collections.abc import Iterable, Sequence

import msgspec

from kvrelay.v1 import cluster_pb2 as pb
from kvrelay.v1.types_pb2 import FAILURE_REASON_OPERATOR, FailureReason
from kvrelay_core.engine_config import Ticket
from kvrelay_core.names import sidecar_id, word
from kvrelay_core.reasons import LIKE_A_CRASH, LocalReason
from kvrelay_core.stripes import Stripe
from kvrelay_core.timing import duration, seconds
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.gateway.budget import Budget
from kvrelay_sidecar.gateway.latency import Latency
from kvrelay_sidecar.gateway.view import ClusterView

SOURCE_GRACE_SECONDS = 0.02
"""How long a source leg may outlast an answered request. A short answer can overtake the source
leg's own response, and aborting that leg would cost its connection."""


class Assignment(msgspec.Struct, frozen=True):
    """The instance that answers a request, with its transfer or the reason why it has none."""

    decode: str
    """The answering instance's id. With no transfer, that instance may have any role."""
    transfer_id: str = ""
    local_reason: str = ""


class StopLeg(msgspec.Struct, frozen=True):
    """Hang up on the source leg of this lease, after `delay` seconds."""

    lease_id: str
    delay: float = 0.0


class MoveRefused(ApiError):
    """No other instance can borrow a draining instance's prompt at present."""


def ticket_of(leg: pb.PrefillLeg) -> Ticket:
    return Ticket(
        "prefill",
        leg.transfer_id,
        leg.lease_id,
        leg.read_token,
        leg.cached_only,
        leg.alignment,
        leg.load_transfer_id,
        leg.tail_tokens,
        Stripe.from_proto(leg.stripe) if leg.HasField("stripe") else None,
    )


def _feeds_a_source(leg: pb.PrefillLeg) -> bool:
    """Whether the leg's transfer is a loan, or takes one stripe to the engine of the next."""
    return leg.cached_only or leg.stripe.index + 1 < leg.stripe.count


Effect = pb.JoinRequest | pb.PrefillLeg | StopLeg | Assignment | ApiError
"""In that order: send this to the control plane, start this source leg, stop one, send the
answering leg to this instance, or end the request with this error."""


class _Source(msgspec.Struct):
    leg: pb.PrefillLeg
    adoptable_since: float | None
    """When the transfer was paired, or None if a new leader could not carry it on. A new leader
    can adopt only a first attempt whose leg we have not stopped, since the number of a later
    attempt is known only to the leader that ordered it. It adopts no loan, head or stripe."""
    live: bool = True
    """False once the transfer has ended. The leg itself may run on."""
    in_flight: bool = True
    finished: pb.PrefillFinished | None = None


class Placement:
    """One request's dealings with the control plane, and the source legs that they start and stop.

    Each `ask` leads to one Assignment or ApiError, at once or after a later event. Asking again
    means that the assigned instance has failed.
    """

    def __init__(self, view: ClusterView, request: pb.PairRequest, budget: Budget) -> None:
        self.decode = ""
        """The instance that answers. It is empty until the latest `ask` has been answered."""
        self.asking = False
        """Whether a PairRequest is unanswered."""
        self.awaits_control = False
        """Whether the request waits for a pairing, or for its transfer to end."""
        self.tokens_held, self.reports_progress = 0, False
        """As in the latest Pairing."""
        self._view = view
        self._request = request
        self._budget = budget
        self._failed_at: dict[str, float] = {}
        """By instance, when a source leg there was stopped because its attempt had failed.
        News that its engine has died or hung can come later than that."""
        self._sources: dict[str, _Source] = {}
        """By lease id, in the plan's order. At most one is live for each transfer."""

    @property
    def timeout(self) -> float:
        """How long after an unanswered `ask` the caller must call `timed_out`."""
        control = self._view.control
        return seconds(control.settings.queue_timeout) + control.timings.silence_timeout

    def ask(self, avoid: Sequence[str]) -> list[Effect]:
        self.decode = ""
        self._request.avoid[:] = avoid
        self._request.lost_engines = len(self._budget.lost)
        if not self._view.control.joined:
            return [*self._stop(self._sources.values()), self._answer(self._choose_alone())]
        self.asking = self.awaits_control = True
        return [pb.JoinRequest(pair=self._request)]

    def timed_out(self) -> list[Effect]:
        return [self._answer(ApiError(503, "The control plane did not place the request in time."))]

    def receive(self, now: float, message: pb.JoinResponse) -> list[Effect]:
        match message.WhichOneof("kind"):
            case "pairing" if self.asking:
                return self._paired(now, message.pairing)
            case "refusal" if self.asking:
                return [*self._keep_only(()), self._answer(self._refused(message.refusal))]
            case "prefill_leg" if source := self._live_source(message.prefill_leg.transfer_id):
                self._note_failure(now, source)
                return self._run_source(now, message.prefill_leg)
            case "transfer_ended":
                return self._transfer_ended(now, message.transfer_ended)
        return []

    def source_finished(self, finished: pb.PrefillFinished, *, lost: bool) -> list[Effect]:
        """A source leg has ended without being stopped, and perhaps because its engine is `lost`.

        The report lets the control plane go on to another engine. So it is withheld from a request
        that may lose no more.
        """
        if source := self._sources.get(finished.lease_id):
            source.in_flight, source.finished = False, finished
            if lost and not source.leg.cached_only:  # A lender computes none of the prompt.
                self._budget.charge(source.leg.prefill, finished.detail)
                if source.live and (error := self._budget.error()):
                    return [error]
        return [pb.JoinRequest(prefill_finished=finished)]

    def engine_lost(self, now: float, instance_id: str, cause: str) -> list[Effect]:
        """Any engine has died or fallen silent. It counts if it was computing this prompt."""
        for source in self._sources.values():
            if source.in_flight and (leg := source.leg).prefill == instance_id:
                finished = pb.PrefillFinished(
                    transfer_id=leg.transfer_id, lease_id=leg.lease_id, detail=cause
                )
                return [*self._stop([source]), *self.source_finished(finished, lost=True)]
        timings = self._view.control.timings
        longest = timings.step_timeout + timings.silence_timeout
        if now - self._failed_at.get(instance_id, -math.inf) > longest:
            return []
        self._budget.charge(instance_id, cause)
        return [error] if (error := self._budget.error()) else []

    def time_in_doubt(self, now: float) -> float:
        """How long a request that has just lost an engine must wait before it goes on to another.

        A source that was stopped a moment ago may have crashed too, and the news can take
        `silence_timeout` to come. The request waits only if that news would end it.
        """
        patience = self._view.control.timings.silence_timeout
        due = {
            engine: failed_at + patience - now
            for source, failed_at in self._failed_at.items()
            if now - failed_at < patience
            and (engine := sidecar_id(source)) not in self._budget.lost
        }
        return max(due.values()) if 0 < self._budget.left <= len(due) else 0.0

    def control_lost(self) -> list[Effect]:
        """Stop the source legs that no new leader will adopt, and stop waiting for a pairing."""
        self.awaits_control = False
        keeps = self._view.control.expects_successor and not self.asking
        sources = self._sources.values()
        effects = self._stop(s for s in sources if not keeps or s.adoptable_since is None)
        return [*effects, self._answer(self._choose_alone())] if self.asking else effects

    def finish(
        self,
        *,
        answered: bool,
        blamed: Sequence[str] = (),
        answer_keys: Sequence[int] = (),
        latency: Latency | None = None,
    ) -> list[Effect]:
        self.asking = self.awaits_control = False
        effects = self._stop(self._sources.values(), SOURCE_GRACE_SECONDS if answered else 0.0)
        finished = pb.RequestFinished(request_id=self._request.request_id, answered=answered)
        if answered and blamed:
            finished.failed.extend(blamed)
        if answer_keys:
            finished.answer_keys.extend(answer_keys)
        if latency:
            latency.fill(finished)
        return [*effects, pb.JoinRequest(request_finished=finished)]

    def running(self, now: float) -> pb.RunningRequest | None:
        """Describe the request to a control plane that the sidecar is joining."""
        if not self.decode:
            return None
        request = self._request
        running = pb.RunningRequest(
            request_id=request.request_id,
            model=self._view.directory.resolve(request.model),
            decode=self.decode,
            prompt_tokens=request.prompt_tokens,
            tenant=request.tenant if request.HasField("tenant") else None,
            client_request_id=request.client_request_id,
        )
        live = [source for source in self._sources.values() if source.live]
        loans = (source.leg for source in live[:-1] if source.leg.cached_only)
        running.earlier_transfers.update({leg.transfer_id: leg.prefill for leg in loans})
        if source := live[-1] if live else None:
            running.transfer_id, running.prefill = source.leg.transfer_id, source.leg.prefill
        if source and source.adoptable_since is not None:
            adoptable = pb.OpenTransfer(
                lease_id=source.leg.lease_id,
                read_token=source.leg.read_token,
                age=duration(now - source.adoptable_since),
                prefill_finished=source.finished,
                client_request_id=request.client_request_id,
                traceparent=request.traceparent,
            )
            running.open.CopyFrom(adoptable)
        return running

    def _paired(self, now: float, pairing: pb.Pairing) -> list[Effect]:
        legs = [*pairing.earlier_legs, pairing.prefill] if pairing.HasField("prefill") else []
        self.tokens_held, self.reports_progress = pairing.tokens_held, pairing.reports_progress
        effects = self._keep_only(legs) if self._sources else []
        for leg in legs:
            started = self._run_source(now, leg)
            # The last stripe's lease carries the earlier stripes too, so its leg is sent first.
            is_last_stripe = leg.stripe.index + 1 == leg.stripe.count
            effects = started + effects if is_last_stripe else effects + started
        assignment = Assignment(pairing.decode, pairing.prefill.transfer_id, pairing.local_reason)
        return [*effects, self._answer(assignment)]

    def _answer(self, answer: Assignment | ApiError) -> Effect:
        self.asking = self.awaits_control = False
        if type(answer) is Assignment:
            self.decode, self.awaits_control = answer.decode, bool(answer.transfer_id)
        return answer

    def _choose_alone(self) -> Assignment | ApiError:
        directory, model, avoid = self._view.directory, self._request.model, self._request.avoid
        if self._request.HasField("move"):
            return ApiError(503, "A move needs the control plane.")
        if peer := directory.choose(model, avoid):
            return Assignment(peer.id, local_reason=LocalReason.NO_CONTROL_PLANE)
        if not directory.knows(model) and (peer := directory.any_engine(avoid)):
            return Assignment(peer.id, local_reason=LocalReason.UNKNOWN_MODEL)
        return ApiError(503, "No instance can take the request.", retry_after=1)

    def _refused(self, refusal: pb.Refusal) -> Assignment | ApiError:
        directory, model, avoid = self._view.directory, self._request.model, self._request.avoid
        if self._request.HasField("move"):
            return MoveRefused(503, refusal.detail)
        retry_after = max(math.ceil(seconds(refusal.retry_after)), 1)
        overloaded = refusal.reason == pb.REFUSAL_REASON_OVERLOADED
        # A control plane that has just taken over refuses for want of instances that we know.
        may_overrule = not overloaded or directory.awaits_rejoins
        if may_overrule and (peer := directory.not_yet_rejoined(model, avoid)):
            return Assignment(peer.id, local_reason=LocalReason.NO_CONTROL_PLANE)
        if overloaded:
            return ApiError(429, refusal.detail, retry_after=retry_after)
        # A sidecar that is shutting down still answers its own clients if no other instance can.
        peer = directory.choose(model, avoid)
        if peer and directory.is_own(peer.id) and self._view.shutting_down:
            return Assignment(peer.id, local_reason=LocalReason.SHUTTING_DOWN)
        unknown = refusal.reason == pb.REFUSAL_REASON_UNKNOWN_MODEL
        if unknown and not avoid and (peer := directory.any_engine()):
            # An engine gives vLLM's own 404, or serves an adapter that was loaded a moment ago.
            return Assignment(peer.id, local_reason=LocalReason.UNKNOWN_MODEL)
        return ApiError(503, refusal.detail, retry_after=retry_after)

    def _transfer_ended(self, now: float, ended: pb.TransferEnded) -> list[Effect]:
        if not (source := self._live_source(ended.transfer_id)):
            return []
        source.live = False
        if ended.failure.reason in LIKE_A_CRASH:
            self._note_failure(now, source)
        # No transfer outlasts the one after it, though a new leader never says that it ended.
        others = any(s.live and not _feeds_a_source(s.leg) for s in self._sources.values())
        self.awaits_control = self.asking or others
        effects = self._stop([source]) if ended.stop_prefill else []
        if ended.fail_request:
            reason = ended.failure.reason
            cause = word(FailureReason.DESCRIPTOR, reason)
            message = f"KV transfer {ended.transfer_id} did not complete: {cause}."
            effects.append(ApiError(503 if reason == FAILURE_REASON_OPERATOR else 502, message))
        return effects

    def _note_failure(self, now: float, source: _Source) -> None:
        if source.in_flight and not source.leg.cached_only:
            self._failed_at[source.leg.prefill] = now

    def _live_source(self, transfer_id: str) -> _Source | None:
        for source in self._sources.values():
            if source.live and source.leg.transfer_id == transfer_id:
                return source
        return None

    def _run_source(self, now: float, leg: pb.PrefillLeg) -> list[Effect]:
        """Make `leg` the source of its transfer. A leg that has the same lease is kept."""
        earlier = self._live_source(leg.transfer_id)
        if earlier and earlier.leg.lease_id == leg.lease_id:
            earlier.adoptable_since = None
            return []
        effects = self._stop([self._sources.pop(earlier.leg.lease_id)]) if earlier else []
        is_adoptable = not (earlier or leg.cached_only or leg.tail_tokens or leg.HasField("stripe"))
        self._sources[leg.lease_id] = _Source(leg, now if is_adoptable else None)
        return [*effects, leg]

    def _keep_only(self, legs: Iterable[pb.PrefillLeg]) -> list[Effect]:
        """Stop and forget every source but the live ones of these legs' transfers."""
        kept = [self._live_source(leg.transfer_id) for leg in legs]
        others = [lease_id for lease_id, source in self._sources.items() if source not in kept]
        return self._stop(map(self._sources.pop, others))

    def _stop(self, sources: Iterable[_Source], delay: float = 0.0) -> list[Effect]:
        effects: list[Effect] = []
        for source in sources:
            if source.in_flight:
                effects.append(StopLeg(source.leg.lease_id, delay))
            source.in_flight, source.adoptable_since = False, None
        return effects
