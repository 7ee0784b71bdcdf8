"""Decides what passes between a connector and the control plane, or in place of a lost one.

`RelayState` does no I/O: messages and the time go in, and effects come out, which `relay.py` sends.
"""

from collections.abc import Iterable
from enum import Enum, auto

from kvrelay.v1.connector_pb2 import Abandon, Command, PoolUsage, Release, Renewal, Report
from kvrelay.v1.types_pb2 import StepTimes
from kvrelay_core.timing import Timings
from kvrelay_sidecar.engine.journal import Journal

Effect = Report | Command
"""A Report goes to the control plane, and a Command to the connector."""

_SILENCES_JOURNALLED = 2
"""One `silence_timeout` for a leader's loss to be noticed, and one for the next to be found."""


class _Mode(Enum):
    RELAYING = auto()
    """A control plane gets the reports, and decides."""
    AWAITING_LEADER = auto()
    """A new leader is expected, so the relay renews whatever the connector holds."""
    ALONE = auto()
    """Nobody will order a pull or a release, so the relay ends every lease and load at once."""


class RelayState:
    """Follows the leases and loads of one connector, from the messages that pass through."""

    def __init__(self) -> None:
        self._mode = _Mode.ALONE
        self._cache_sequence = 0
        self.connector_gone()

    def connector_gone(self) -> None:
        self.usage: PoolUsage | None = None
        self.step_times: StepTimes | None = None
        self.journal = Journal()
        self._leases: set[str] = set()
        self._loads: set[str] = set()

    def control_joined(self) -> None:
        self._mode = _Mode.RELAYING

    def control_lost(self, *, expects_successor: bool) -> list[Effect]:
        self._mode = _Mode.AWAITING_LEADER if expects_successor else _Mode.ALONE
        if expects_successor:
            return self._renew()
        return self._end(sorted(self._leases), sorted(self._loads))

    def command(self, command: Command) -> Command:
        """Take note of a command on its way to the connector, and return it."""
        if command.HasField("release"):
            self._leases.discard(command.release.lease_id)
            self.journal.forget(command.release.lease_id)
        return command

    def report(self, now: float, report: Report, timings: Timings, *, is_up: bool) -> list[Effect]:
        """Until the engine `is_up`, the control plane does not know it, and gets no reports."""
        leases: Iterable[str] = ()
        loads: Iterable[str] = ()
        self.journal.record(now, report)
        match kind := report.WhichOneof("kind"):
            case "holdings":
                leases, loads = report.holdings.lease_ids, sorted(report.holdings.load_progress)
                self._leases, self._loads = set(), set()
                self.journal.forget_before(now - _SILENCES_JOURNALLED * timings.silence_timeout)
                news = (report.holdings.usage, report.holdings.cache_sequence)
                if not (leases or loads) and news == (self.usage, self._cache_sequence):
                    return []  # There is nothing to renew, and the sidecar has its own heartbeat.
                self.usage, self._cache_sequence = news
            case "usage":
                self.usage = report.usage
            case "step_times":
                self.step_times = report.step_times
            case "chunk_announced":
                leases = [report.chunk_announced.lease_id]
            case "lease_ended":
                self._leases.discard(report.lease_ended.lease_id)
            case "load_waiting":
                loads = [report.load_waiting.transfer_id]
            case "load_finished":
                self._loads.discard(report.load_finished.transfer_id)
        self._leases.update(leases)
        self._loads.update(loads)
        if self._mode is _Mode.ALONE or not is_up:
            return self._end(leases, loads)
        if kind == "holdings" and self._mode is _Mode.AWAITING_LEADER:
            return [report, *self._renew()]
        return [report]

    def latest(self) -> list[Report]:
        """What a control plane needs to know of the engine before its next reports."""
        reports = [Report(usage=self.usage)] if self.usage else []
        return reports + ([Report(step_times=self.step_times)] if self.step_times else [])

    def _renew(self) -> list[Effect]:
        renewal = Renewal(lease_ids=sorted(self._leases), transfer_ids=sorted(self._loads))
        return [Command(renewal=renewal)] if self._leases or self._loads else []

    def _end(self, leases: Iterable[str], loads: Iterable[str]) -> list[Effect]:
        releases = [self.command(Command(release=Release(lease_id=name))) for name in leases]
        return [*releases, *(Command(abandon=Abandon(transfer_id=name)) for name in loads)]
