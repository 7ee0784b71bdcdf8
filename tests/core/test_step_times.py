"""The arithmetic by which engines are paced and forecast."""

import math
from dataclasses import replace

import pytest

from kvrelay_core.step_times import StepTimes, Work

TIMES = StepTimes(fixed=0.02, per_stream=0.001, per_context=1e-6, per_token=5e-4, per_pair=2e-7)


@pytest.mark.parametrize("gap", [0.04, 0.3])
@pytest.mark.parametrize("start", [0, 5000])
def test_the_allowance_fills_the_budget_exactly(gap, start):
    streams = Work(3, 900)
    step = streams.with_chunk(start, TIMES.allowance(gap, streams, start))
    assert TIMES.seconds(step) == pytest.approx(TIMES.budget(gap, 1))
    assert 0.9 * gap < TIMES.budget(gap, 1) <= gap


def test_the_allowance_shrinks_with_context_streams_and_noise():
    usual = TIMES.allowance(0.1, Work(2, 1000), 0)
    assert TIMES.allowance(0.1, Work(2, 1000), 10_000) < usual / 4
    assert TIMES.allowance(0.1, Work(20, 30_000), 0) < usual / 2
    assert replace(TIMES, step_margin=1.3).allowance(0.1, Work(2, 1000), 0) < 0.8 * usual
    assert TIMES.allowance(0.1, Work(2, 1000), 0, drift=1.3) < 0.8 * usual


@pytest.mark.parametrize(("gap", "streams"), [(0.03, 100), (0.001, 1)])
def test_prompts_advance_even_where_streams_alone_miss_the_gap(gap, streams):
    assert TIMES.allowance(gap, Work(streams, 100 * streams), 0) > 1


def test_an_engine_is_full_only_of_streams_that_it_could_have_kept_to_the_gap():
    assert TIMES.fullness(0.03, Work(5, 0)) == pytest.approx(0.5)
    assert TIMES.fullness(0.01, Work(500, 0)) == TIMES.fullness(0, Work(500, 0)) == 0


@pytest.mark.parametrize("bad", [{"fixed": -1}, {"per_pair": math.nan}, {"margin": 0}])
def test_implausible_times_are_not_believed(bad):
    assert StepTimes.from_proto(TIMES.to_proto()) == TIMES
    assert StepTimes.from_proto(replace(TIMES, **bad).to_proto()) is None
