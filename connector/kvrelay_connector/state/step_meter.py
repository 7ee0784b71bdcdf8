"""Measures an engine's steps, and fits `StepTimes` to them."""

import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from kvrelay_connector.state.step_costs import fit_costs
from kvrelay_core.step_times import StepTimes, Work

STEPS_PER_KIND = 7
"""Steps of about the same work are one kind, and the median of its latest stands for it. So a rare
kind is not crowded out by a common one, and a step that compiled a kernel changes nothing."""
AGEING_SECONDS = 30.0
"""A step that was taken this long ago has half the weight of a current one."""
REFIT_SECONDS, EAGER_STEPS = 1.0, 64
"""The fit is redone this often, and after each of an engine's first steps."""
MARGIN_STEPS, MARGIN_RANK = 200, 0.97
"""A margin covers this share of so many recent steps that had streams."""
LEAST_MARGIN, FIRST_MARGIN = 1.02, 1.1
"""The least is for a token's way to its client."""
MOST_MARGIN, MOST_STEP_MARGIN = 1.3, 1.7
"""Past these, the machine stalls whatever the steps hold, and smaller ones would only cost
throughput. The first limits streams, which cost a request more to wait for than prompt tokens."""
DRIFT_WEIGHT, MOST_DRIFT = 0.3, 1.5
"""The weight of the latest step in the drift, and the most by which one counts as slow or fast."""
_FEWEST_FOR_A_MARGIN = 30


class _Step(NamedTuple):
    seconds: float
    ended: float
    work: Work


class StepMeter:
    """Tell it when each step is scheduled, and when each ends. Several may be under way at once."""

    def __init__(self) -> None:
        self.times: StepTimes | None = None
        """None until the engine has computed a prompt."""
        self._under_way: deque[tuple[float, Work]] = deque()
        self._last_end: float | None = None
        """When the previous step ended, or None if the engine has been idle since."""
        self._kinds: dict[tuple[int, ...], deque[_Step]] = {}
        self.drift = 1.0
        """The latest steps' times over their predictions. A machine that shares its memory bus or
        its power budget is slow or fast for many steps on end."""
        self._ratios: deque[tuple[float, float]] = deque(maxlen=MARGIN_STEPS)
        """For each recent step with streams, its time over its prediction, and the drift before."""
        self._steps = 0
        self._fitted = -math.inf

    def step_scheduled(self, now: float, work: Work) -> None:
        self._under_way.append((now, work))

    def went_idle(self) -> None:
        self._last_end = None

    def step_ended(self, now: float, token_gap: float) -> None:
        """A step counts from the end of the one before, since that is the gap that streams see."""
        scheduled, work = self._under_way.popleft()
        step = _Step(now - (scheduled if self._last_end is None else self._last_end), now, work)
        self._last_end = now
        if not (work.streams or work.tokens) or step.seconds <= 0:
            return
        kind = tuple(int(count).bit_length() for count in (work.streams, work.tokens, work.context))
        self._kinds.setdefault(kind, deque(maxlen=STEPS_PER_KIND)).append(step)
        # How much a step far below the gap strays says little of one that fills it.
        times = self.times
        predicted = times.seconds(work) if times and work.streams else 0.0
        if times and predicted * self.drift * times.step_margin > token_gap / 2:
            self._ratios.append((ratio := step.seconds / predicted, self.drift))
            self.drift += DRIFT_WEIGHT * (min(max(ratio, 1 / MOST_DRIFT), MOST_DRIFT) - self.drift)
        self._steps += 1
        if self._steps <= EAGER_STEPS or now - self._fitted >= REFIT_SECONDS:
            self._fitted = now
            self._fit(now, work)

    def _fit(self, now: float, latest: Work) -> None:
        typical = [sorted(steps)[(len(steps) - 1) // 2] for steps in self._kinds.values()]
        if not any(step.work.tokens for step in typical):
            return
        weights = [
            len(steps) / (1 + ((now - step.ended) / AGEING_SECONDS) ** 2)
            for step, steps in zip(typical, self._kinds.values(), strict=True)
        ]
        costs = fit_costs([it.work for it in typical], [it.seconds for it in typical], weights)
        context = self.times.stream_context if self.times else 0
        if latest.streams and not latest.tokens:
            context = int(latest.context / latest.streams)
        margin = _margin((ratio for ratio, _ in self._ratios), MOST_MARGIN)
        step_margin = _margin((ratio / drift for ratio, drift in self._ratios), MOST_STEP_MARGIN)
        self.times = StepTimes(*costs, margin, context, step_margin)


def _margin(ratios: Iterable[float], most: float) -> float:
    if len(ordered := sorted(ratios)) < _FEWEST_FOR_A_MARGIN:
        return FIRST_MARGIN
    return min(max(LEAST_MARGIN, ordered[int(MARGIN_RANK * len(ordered))]), most)
