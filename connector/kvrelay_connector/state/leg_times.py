"""Notes when each leg passes each stage up to its first token, for its request's record."""

from collections.abc import Iterable
from typing import Literal

from kvrelay.v1.connector_pb2 import LegTimed, Report

Stage = Literal["load_start_ms", "load_end_ms", "compute_start_ms"]


class LegTimes:
    """Legs are named by vLLM's request ids. Those that were never added are ignored."""

    def __init__(self) -> None:
        self._legs: dict[str, tuple[float, LegTimed]] = {}

    def add(self, now: float, leg_id: str, request_id: str, transfer_id: str) -> None:
        self._legs[leg_id] = now, LegTimed(request_id=request_id, transfer_id=transfer_id)

    def passed(self, now: float, stage: Stage, leg_ids: Iterable[str]) -> None:
        """Only the first time counts, since a preempted leg passes a stage again."""
        for arrived, timed in filter(None, map(self._legs.get, leg_ids)):
            if not timed.HasField(stage):
                setattr(timed, stage, 1000 * (now - arrived))

    def end(self, now: float, leg_ids: Iterable[str]) -> list[Report]:
        """These legs have their first tokens, or are over."""
        reports = []
        for leg_id in leg_ids:
            if leg := self._legs.pop(leg_id, None):
                arrived, timed = leg
                timed.end_ms = 1000 * (now - arrived)
                reports.append(Report(leg_timed=timed))
        return reports
