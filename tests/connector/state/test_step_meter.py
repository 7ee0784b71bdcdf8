"""What a connector learns from the steps of an engine whose true times are known."""

import itertools
import random
from dataclasses import replace

import pytest

from kvrelay_connector.state.step_meter import StepMeter
from kvrelay_connector.state.step_reports import StepReports
from kvrelay_core.step_times import StepTimes, Work

TRUE = StepTimes(fixed=0.02, per_stream=0.001, per_context=1e-6, per_token=5e-4, per_pair=2e-7)
UNSEEN = [Work(40, 60_000), Work(3, 900).with_chunk(6000, 50), Work().with_chunk(0, 1000)]


class Engine:
    def __init__(self):
        self.meter, self.now, self._random = StepMeter(), 0.0, random.Random(0)

    def run(self, steps, slowdown=lambda: 1, in_flight=1):
        under_way = []
        for _ in range(steps):
            streams, tokens = self._random.randrange(24), self._random.choice([0, 0, 20, 500])
            work = Work(streams, streams * self._random.randrange(2000))
            work = work.with_chunk(self._random.randrange(4000), tokens) if tokens else work
            self.meter.step_scheduled(self.now, work)
            under_way.append(work)
            if len(under_way) == in_flight:
                self.now += TRUE.seconds(under_way.pop(0)) * slowdown()
                self.meter.step_ended(self.now, token_gap=0)

    def errors(self):
        return [self.meter.times.seconds(work) / TRUE.seconds(work) for work in UNSEEN]


@pytest.mark.parametrize("in_flight", [1, 2])
def test_each_cost_is_found_also_with_asynchronous_scheduling(in_flight):
    (engine := Engine()).run(300, in_flight=in_flight)
    assert engine.errors() == pytest.approx([1] * 3, rel=0.01)
    assert engine.meter.times.margin < 1.05


def test_rare_stalls_change_nothing():
    rng = random.Random(1)
    (engine := Engine()).run(2000, lambda: 50 if rng.random() < 0.005 else 1)
    assert engine.errors() == pytest.approx([1] * 3, rel=0.03)


@pytest.mark.parametrize(
    "work",
    [Work().with_chunk(0, 3), Work().with_chunk(768, 200), Work().with_chunk(0, 8000), Work(64, 9)],
)
def test_a_rare_kind_of_step_that_is_timed_as_next_to_nothing_changes_nothing(work):
    (engine := Engine()).run(60)
    engine.meter.step_scheduled(engine.now, work)
    engine.meter.step_ended(engine.now + 0.0005, token_gap=0)
    assert engine.errors() == pytest.approx([1] * 3, rel=0.03)


def fitted(steps):
    """The times that a new engine has after these steps, each as its work and its seconds."""
    meter = StepMeter()
    for work, seconds in steps:
        meter.step_scheduled(0, work)
        meter.step_ended(seconds, token_gap=0)
        meter.went_idle()
    return meter.times


def test_a_new_engine_is_timed_rightly_despite_slow_first_steps_and_a_last_one_timed_short():
    slowdowns = [200, 50, 1, 1, 1, 1, 1, 1, 0.01]
    chunks = [(0, 16), (0, 32), (0, 64), (0, 128), (0, 256), (256, 256), (512, 256), (1024, 256)]
    works = [Work().with_chunk(*chunk) for chunk in [*chunks, (2048, 256)]]
    times = fitted((w, TRUE.seconds(w) * slow) for w, slow in zip(works, slowdowns, strict=True))
    work = Work().with_chunk(1000, 256)
    assert times.seconds(work) == pytest.approx(TRUE.seconds(work), rel=0.05)


PROMPTS = [Work().with_chunk(0, tokens) for tokens in (16, 64, 128, 256)]
STREAMS = [Work(1, 20)] * 7 + [Work(8, 160)] * 5
LAST_TOKENS = [Work(1, context) for context in (64, 256, 1024, 4096)]


@pytest.mark.parametrize("short", [*([it] for it in PROMPTS), LAST_TOKENS])
def test_the_few_steps_of_a_calibration_outvote_those_that_are_timed_short(short):
    works = PROMPTS + STREAMS + [it for it in short if it not in PROMPTS]
    times = fitted((work, 0.0005 if work in short else TRUE.seconds(work)) for work in works)
    for work in PROMPTS + STREAMS:
        assert times.seconds(work) == pytest.approx(TRUE.seconds(work), rel=0.1)


@pytest.mark.parametrize("streams", [STREAMS, [*STREAMS, Work(64, 6e6)]], ids=["short", "long"])
def test_a_long_prompt_is_believed_though_short_ones_take_far_longer_for_each_token(streams):
    """No five costs describe an engine whose steps have a higher floor once they hold a prompt."""
    gpu = StepTimes(0.007, 3e-5, 4e-8, 2.5e-5, 6e-10)
    prompts = [Work().with_chunk(0, tokens) for tokens in (4, 8, 16, 32, 64, 4096)]
    steps = [(work, gpu.seconds(work)) for work in streams]
    steps += [(work, max(0.04, gpu.seconds(work))) for work in prompts]
    assert fitted(steps).seconds(prompts[-1]) == pytest.approx(gpu.seconds(prompts[-1]), rel=0.2)


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="a limit: see docs/objectives.md")
def test_prompts_cost_something_though_the_host_was_busy_during_the_small_steps():
    """These times are like those of an engine that starts beside several others, on two cores."""
    busy = [(PROMPTS[0], 0.325), *((work, 0.05) for work in STREAMS)]
    quiet = [(Work().with_chunk(start, 256), 0.03) for start in range(0, 1024, 256)]
    times = fitted(busy + quiet)
    assert times.seconds(Work(1, 100)) < times.seconds(Work().with_chunk(0, 4000))


def test_noise_widens_the_margin_and_a_slower_machine_the_costs():
    rng = random.Random(1)
    (engine := Engine()).run(1000, lambda: rng.lognormvariate(0, 0.08))
    assert 1.1 < engine.meter.times.margin < 1.3
    engine.run(2000, lambda: 2)
    assert engine.errors() == pytest.approx([2] * 3, rel=0.1)


def test_slow_spells_widen_the_margin_for_streams_but_prompts_follow_them():
    spells = itertools.cycle([1] * 150 + [1.25] * 50)
    (engine := Engine()).run(1000, lambda: next(spells))
    times = engine.meter.times
    assert times.step_margin < 1.1 < times.margin and engine.meter.drift > 1.1


def test_the_drift_recovers_from_a_spell_that_made_the_steps_short():
    (engine := Engine()).run(300, lambda: 1)
    meter, gap, streams = engine.meter, 0.3, Work(1, 100)
    for slowdown in [1, 1.6] * 30 + [3] * 10 + [1] * 20:
        work = streams.with_chunk(0, meter.times.allowance(gap, streams, 0, meter.drift))
        meter.step_scheduled(engine.now, work)
        engine.now += TRUE.seconds(work) * slowdown
        meter.step_ended(engine.now, gap)
    assert meter.drift < 1.05


def test_time_without_work_is_no_part_of_a_step():
    meter = StepMeter()
    for now in (0, 100, 200):
        meter.step_scheduled(now, work := Work().with_chunk(0, 100))
        meter.step_ended(now + 0.1, token_gap=0)
        meter.went_idle()
    assert meter.times.seconds(work) == pytest.approx(0.1)


def test_only_news_is_reported_at_once():
    reports, slower = StepReports(), replace(TRUE, fixed=0.03)
    sent = [(0, TRUE), (1, replace(TRUE, fixed=0.0201)), (2, slower), (3, slower), (8, slower)]
    assert [now for now, times in sent if reports.step_times(now, times)] == [0, 2, 8]
    sent = [(0, 90), (0.01, 80), (0.2, 70), (0.21, 0)]
    assert [left for now, left in sent if reports.progress(now, {"r": left})] == [90, 70, 0]
