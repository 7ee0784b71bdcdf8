"""Thins out what an engine tells the control plane after its steps, of which it takes many."""

import math

from kvrelay_core.step_times import StepTimes, Work

PROGRESS_SECONDS = 0.1
"""Progress is reported at most this often, but the end of a prompt at once."""
REPEAT_SECONDS = 5.0
"""Step times are reported at least this often while the engine works, for a sidecar that is new."""
NOTICEABLE = 0.03


class StepReports:
    def __init__(self) -> None:
        self._times: StepTimes | None = None
        self._times_sent = self._progress_sent = -math.inf

    def step_times(self, now: float, times: StepTimes | None) -> StepTimes | None:
        """`times`, if they are worth reporting."""
        old, is_due = self._times, now - self._times_sent >= REPEAT_SECONDS
        if not times or not (is_due or (times is not old and (not old or _differ(old, times)))):
            return None
        self._times, self._times_sent = times, now
        return times

    def progress(self, now: float, tokens_left: dict[str, int]) -> dict[str, int]:
        """`tokens_left`, if it is worth reporting."""
        is_due = now - self._progress_sent >= PROGRESS_SECONDS
        if not tokens_left or not (is_due or 0 in tokens_left.values()):
            return {}
        self._progress_sent = now
        return tokens_left


def _differ(old: StepTimes, new: StepTimes) -> bool:
    def predictions(times: StepTimes) -> list[float]:
        streams = (Work(count, count * times.stream_context) for count in (1, 16))
        return [
            times.margin,
            times.step_margin,
            *map(times.seconds, (*streams, Work().with_chunk(0, 512))),
        ]

    pairs = zip(predictions(old), predictions(new), strict=True)
    return not all(math.isclose(a, b, rel_tol=NOTICEABLE) for a, b in pairs)
