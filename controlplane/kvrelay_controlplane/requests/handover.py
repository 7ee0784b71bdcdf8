"""A new leader carries on the transfers that the last one began.

Transfers are never written to the store. Each is rebuilt from three sidecars: the gateway knows its
ids, and those of its two engines repeat what their connectors have reported. They join in any
order, so for one silence timeout after taking over, a leader renews whatever lease or load it does
not know, and keeps the reports about it. Once a transfer's gateway and both its instances are here,
it is adopted under fresh deadlines, and its reports are replayed as if they had just come. Its pull
orders are then sent again, which does no harm.

What is still incomplete when the time is up ends as after any loss of the control plane: the lease
is released, and the decode engine computes what it lacks.
"""

from dataclasses import dataclass, field

from kvrelay.v1.cluster_pb2 import PrefillFinished, RunningRequest
from kvrelay.v1.connector_pb2 import Report
from kvrelay.v1.types_pb2 import TRANSFER_STATE_RECOMPUTED
from kvrelay_controlplane.base.context import MAX_NAME, Context
from kvrelay_controlplane.fleet.ledger import Ledger
from kvrelay_controlplane.fleet.registry import Registry
from kvrelay_controlplane.planning.plan import Candidate, Plan
from kvrelay_controlplane.planning.request import Request
from kvrelay_controlplane.requests.admission import Admission
from kvrelay_controlplane.transfers.reports import Reports
from kvrelay_controlplane.transfers.tracker import Tracker

MAX_KEPT_REPORTS = 100_000
"""Reports beyond this many are treated as stale, so their prompts are computed again."""


@dataclass(slots=True)
class Handover:
    """Collects the pieces of the last leader's transfers, and adopts those that are complete."""

    _context: Context
    _registry: Registry
    _ledger: Ledger
    _admission: Admission
    _tracker: Tracker
    _reports: Reports
    is_open: bool = field(default=False, init=False)
    """True for one `silence_timeout` after this control plane has taken over."""
    _named: dict[str, tuple[Request, RunningRequest]] = field(default_factory=dict, init=False)
    """The transfers that gateways have named and that are not yet adopted, by id."""
    _kept: dict[str, list[tuple[str, Report]]] = field(default_factory=dict, init=False)
    """The reports that wait to be replayed and their senders, by transfer id."""
    _room: int = field(default=MAX_KEPT_REPORTS, init=False)

    def open(self) -> None:
        self.is_open = True
        due = self._context.now + self._context.policy.silence_timeout
        self._context.deadlines.set("handover", due, self._close)

    def expect(self, request: Request, running: RunningRequest) -> None:
        """A joining gateway has named a transfer."""
        ids = running.transfer_id, running.open.lease_id, running.open.read_token
        whole = all(0 < len(name) <= MAX_NAME for name in ids)
        if self.is_open and whole and not self._tracker.knows(running.transfer_id):
            self._named[running.transfer_id] = request, running
        else:
            self._give_up(request, running)

    def keeps(self, sender: str, report: Report) -> bool:
        """While open, keep a report and return True if its transfer may yet be adopted."""
        if not (self._room and (kind := report.WhichOneof("kind"))):
            return False
        transfer_id = getattr(report, kind).transfer_id
        if self._tracker.knows(transfer_id):
            return False
        self._kept.setdefault(transfer_id, []).append((sender, report))
        self._room -= 1
        return True

    def prefill_finished(self, gateway: str, finished: PrefillFinished) -> None:
        request, running = self._named.get(finished.transfer_id, (None, None))
        if request and running and request.gateway == gateway:
            running.open.prefill_finished.CopyFrom(finished)

    def adopt(self) -> None:
        """Carry on each transfer whose three sidecars have all joined."""
        for request, running in list(self._named.values()):
            if not (self._registry.get(running.prefill) and self._registry.get(running.decode)):
                continue
            del self._named[running.transfer_id]
            if self._admission.is_running(request) and (plan := self._plan(running)):
                self._admission.adopt(request, plan, running)
                self._replay(running.transfer_id, first=running.prefill)
                self._reports.prefill_finished(request.gateway, running.open.prefill_finished)
            else:
                self._give_up(request, running)

    def _plan(self, running: RunningRequest) -> Plan | None:
        """The plan that the last leader made, if both of its engines can still carry it out."""
        p, d = self._registry.get(running.prefill), self._registry.get(running.decode)
        if not (p and d and all(end.kept_open and end.working_incarnation for end in (p, d))):
            return None
        if not p.transport_to(d) or running.open.lease_id in self._tracker.by_lease:
            return None
        source, sink = (Candidate(end, self._ledger[end.id]) for end in (p, d))
        return Plan.pair(source, sink, running.prompt_tokens, "chosen by an earlier leader")

    def _give_up(self, request: Request, running: RunningRequest) -> None:
        self._tracker.record_lost(running)
        self._replay(running.transfer_id)
        if running.HasField("open"):
            ended = self._context.message(request.gateway).transfer_ended
            ended.request_id, ended.transfer_id = request.id, running.transfer_id
            ended.state, ended.stop_prefill = TRANSFER_STATE_RECOMPUTED, True

    def _replay(self, transfer_id: str, first: str = "") -> None:
        """The source must go `first`, since an arrival counts only after its announcement."""
        kept = self._kept.pop(transfer_id, ())
        for sender, report in sorted(kept, key=lambda entry: entry[0] != first):
            self._reports.receive(sender, report.WhichOneof("kind"), report)

    def _close(self) -> None:
        self.is_open = False
        while self._named:
            self._give_up(*self._named.popitem()[1])
        for transfer_id, kept in list(self._kept.items()):
            # Most of these reports are about loads that have finished, and need no answer.
            done = {sender for sender, report in kept if report.HasField("load_finished")}
            kept[:] = [entry for entry in kept if entry[0] not in done]
            self._replay(transfer_id)
