"""Judges each request by its model's objectives, and learns from it for later forecasts."""

from dataclasses import dataclass

from kvrelay.v1.cluster_pb2 import RequestFinished
from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.base.effects import FirstTokenTimed
from kvrelay_controlplane.fleet.ledger import Ledger
from kvrelay_controlplane.fleet.traffic import Outcome, Traffic
from kvrelay_controlplane.planning.request import Request

_MAX_SECONDS = 86_400


@dataclass(slots=True)
class Outcomes:
    """Moves and trials are not judged, nor is a request whose client is committed already."""

    _context: Context
    _ledger: Ledger
    _traffic: Traffic

    def queue_wait(self, request: Request, place: int) -> float:
        """The seconds for which a request with so many others before it would wait for room."""
        return (place + 1) * self._traffic[request.served_model].end_interval

    def admitted(self, request: Request) -> None:
        if request.served_model and not request.holder:
            traffic = self._traffic[request.served_model]
            traffic.note_answer(request.prefill_seconds, refused=False)
            traffic.note_prompt(has_cached_prefix=request.tokens_held > 0)

    def refused(self, request: Request) -> None:
        if _counts(request):
            traffic = self._traffic[request.served_model]
            traffic.note_answer(request.prefill_seconds, refused=True)
            traffic.outcomes[Outcome.REFUSED] += bool(request.objectives)

    def finished(self, request: Request, finished: RequestFinished, *, others_wait: bool) -> None:
        if not request.served_model:
            return
        now, traffic, claim = self._context.now, self._traffic[request.served_model], request.claim
        first_token = self._first_token(request, finished)
        if claim:
            traffic.note_end(now, others_wait=others_wait)
        if finished.tokens:
            traffic.note_output(finished.tokens)
        elif first_token and request.step_seconds:
            traffic.note_output((now - request.asked - first_token) / request.step_seconds)
        if not _counts(request):
            return
        if first_token is not None and request.forecast:
            if request.unhindered:
                traffic.note_overhead(first_token - request.unhindered)
            if request.long_wait:
                wait, rest = request.long_wait
                traffic.note_wait(first_token - rest, wait)
            self._context.emit(FirstTokenTimed(first_token, request.forecast))
        objectives, waited = request.objectives, first_token or now - request.asked
        if 0 < objectives.first_token < waited and (first_token or not finished.answered):
            traffic.outcomes[Outcome.LATE_FIRST_TOKEN] += 1
        elif objectives and first_token:
            is_wide = 0 < objectives.token_gap < finished.token_gap
            traffic.outcomes[Outcome.WIDE_TOKEN_GAP if is_wide else Outcome.MET] += 1

    def _first_token(self, request: Request, finished: RequestFinished) -> float | None:
        """As the gateway saw it or, for an answer that was not streamed, as the engine reported."""
        if finished.HasField("first_token"):
            return finished.first_token if 0 < finished.first_token < _MAX_SECONDS else None
        if not (request.reports_progress and (claim := request.claim)):
            return None
        began = self._ledger[claim.instance_id].streaming.get(claim)
        return began - request.asked if began and began > request.asked else None


def _counts(request: Request) -> bool:
    return bool(request.served_model) and not (request.committed or request.holder or request.trial)
