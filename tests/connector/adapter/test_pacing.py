"""Pacing and tails on vLLM's own scheduler, with a clock that follows a known cost of each step."""

from dataclasses import replace

import pytest

from kvrelay.v1.connector_pb2 import ChunkArrived
from kvrelay.v1.types_pb2 import FEATURE_PACING, FEATURE_TAILS
from kvrelay_core.engine_config import PrefixKeys, Ticket
from kvrelay_core.step_times import StepTimes, Work
from tests.connector.families import BLOCK
from tests.connector.transfers import Transfer, fresh, host_tier, pull_order, warm
from tests.engines.processes import eventually

pytestmark = [pytest.mark.slow, pytest.mark.every_release]

TRUE = StepTimes(fixed=0.02, per_stream=0.002, per_token=0.001, per_pair=8e-6)
GAP = 0.05


class Timed:
    """An engine whose steps take what `TRUE` says, and which has been timed."""

    def __init__(self, engine, clock, gap=GAP):
        self.engine, self._clock, self._seconds = engine, clock, []
        self.widest_gap, self.steps = 0, []
        """For each step, the prompt tokens that it computed, by request."""
        collect = engine.collect

        def take_time():
            clock.now += self._seconds.pop(0)
            return collect()

        engine.collect = take_time
        for prompts, length in ((1, 8), (3, 8), (1, 40), (1, 6 * BLOCK), (2, 20)):
            self.finish(*(self.add(length, 6) for _ in range(prompts)))
        engine.link.timings = replace(engine.link.timings, token_gap_objective=gap)
        self.widest_gap, self.steps = 0, []

    def add(self, length, output=1, params=None):
        return self.engine.add(f"r{len(self.engine.computed)}", fresh(length), output, params)

    def stream(self, count=1):
        streams = [self.add(5, 500) for _ in range(count)]
        for _ in range(4):
            self.step()
        self.widest_gap, self.steps = 0, []
        return streams

    def step(self):
        engine, work, prompts = self.engine, Work(), {}
        for name, count in engine.schedule().num_scheduled_tokens.items():
            request = engine.scheduler.requests[name]
            if (start := request.num_computed_tokens - count) < request.num_prompt_tokens - 1:
                work, prompts[name] = work.with_chunk(start, count), count
            else:
                work = work._replace(streams=work.streams + 1)
        self._seconds.append(TRUE.seconds(work))
        self.steps.append(prompts)
        if work.streams:
            self.widest_gap = max(self.widest_gap, self._seconds[-1])
        if len(engine._scheduled) > engine.config.scheduler_config.async_scheduling:
            engine.launch()
            engine.collect()

    def finish(self, *requests):
        """Returns them in the order in which they finished."""
        order = []
        for _ in range(2000):
            self.step()
            order += [r for r in requests if r.is_finished() and r not in order]
            if len(order) == len(requests):
                return order
        raise AssertionError("a request has starved")

    def chunks(self, request):
        return [step[request.request_id] for step in self.steps if request.request_id in step]


@pytest.mark.parametrize("family", ["full", "window", "recurrent"])
def test_beside_a_stream_a_prompt_fills_the_gap_and_its_chunks_shrink(engine, clock, family):
    d = Timed(engine(family), clock)
    d.stream()
    d.finish(prompt := d.add(8 * BLOCK))
    assert 0.85 * GAP < d.widest_gap <= GAP
    chunks = d.chunks(prompt)
    assert sum(chunks) == 8 * BLOCK and max(chunks[-6:]) < 0.6 * max(chunks[:6])


@pytest.mark.parametrize("gap, streams", [(GAP, 0), (0, 1)])
def test_without_a_stream_or_an_objective_steps_are_full(engine, clock, gap, streams):
    d = Timed(engine(), clock, gap)
    d.stream(streams)
    d.finish(first := d.add(4 * BLOCK), d.add(4 * BLOCK))
    assert d.chunks(first)[0] == 2 * BLOCK - streams


def test_many_prompts_share_one_allowance_in_their_order(engine, clock):
    d = Timed(engine(), clock)
    d.stream(2)
    prompts = [d.add(length) for length in (300, 40, 200, 90, 30, 150)]
    # A short prompt may share the last step of a long one, and so end just before it.
    assert all(abs(prompts.index(it) - n) <= 1 for n, it in enumerate(d.finish(*prompts)))
    assert d.widest_gap <= GAP
    assert len(d.steps) < 1.25 * 810 / TRUE.allowance(GAP / 1.1, Work(2), 100)


def test_a_prompt_deep_in_its_cache_is_paced_from_its_first_step(start, clock):
    d = Timed(start(), clock)
    history = d.finish(d.add(12 * BLOCK))[0].prompt_token_ids
    d.stream()
    d.finish(d.engine.add("next turn", [*history, *fresh(60)]))
    assert d.engine.computed["next turn"] == 60 and d.widest_gap <= GAP


def test_a_pulled_request_does_not_wait_for_a_paced_prompt(engine, clock):
    p, d = engine(), Timed(engine(), clock)
    d.stream()
    local = d.add(12 * BLOCK)
    p.add("t", prompt := fresh(2 * BLOCK), params=Ticket("prefill", "t", "t", "secret").to_params())
    p.step()
    p.settle()
    pulled = d.engine.add("t", prompt, 1, Ticket("decode", "t").to_params())
    d.engine.link.command(pull_order(p, *p.link.reported("chunk_announced")))
    d.step()
    assert d.engine.link.reported("load_reserved")
    d.step()  # With asynchronous scheduling, the worker only now gets the order.

    def has_arrived():
        """Steps take no real time here, so they would outrun the transport's threads."""
        unreported = d.engine.workers[0].connector._worker.puller._pulls._results
        assert d.engine.link.reported("chunk_arrived") or ChunkArrived in map(type, unreported)

    eventually(has_arrived, interval=0.002)
    d.finish(pulled)
    assert d.engine.computed["t"] == 1 and d.engine.computed[local.request_id] < 6 * BLOCK


def test_a_stream_too_many_waits_until_another_has_ended(engine, clock):
    d = Timed(engine(), clock, gap=0.03)
    requests = [d.add(5, 20) for _ in range(12)]
    assert d.finish(*requests) == requests
    assert 0.025 < d.widest_gap <= 0.031


def test_an_objective_that_no_step_can_meet_holds_no_stream_back(start, clock):
    d = Timed(start(), clock, gap=0.001)
    d.finish(*(d.add(5, 60) for _ in range(12)))
    assert d.widest_gap >= TRUE.seconds(Work(12))


def test_an_engine_with_a_tier_is_paced_too(start, clock):
    d = Timed(start(siblings=host_tier()), clock)
    d.stream()
    d.finish(d.add(3 * BLOCK), d.add(3 * BLOCK))
    assert 0.85 * GAP < d.widest_gap <= GAP


def test_the_operators_own_limit_still_holds(start, clock):
    def limit(config):
        config.scheduler_config.long_prefill_token_threshold = 12

    d = Timed(start(edit=limit), clock)
    d.stream()
    d.finish(prompt := d.add(BLOCK))
    assert max(d.chunks(prompt)) == 12


def test_step_times_and_the_progress_that_was_asked_for_are_reported(engine, clock):
    d = Timed(engine(), clock)
    times = StepTimes.from_proto(d.engine.link.reported("step_times")[-1])
    for work in (Work(4), Work().with_chunk(500, 200)):
        assert times.seconds(work) == pytest.approx(TRUE.seconds(work), rel=0.05)
    named = PrefixKeys([1], [BLOCK], 7 * BLOCK, request_id="mine").to_params()
    d.finish(d.add(7 * BLOCK, 3, named), d.add(BLOCK, 3))
    reports = [dict(report.tokens_left) for report in d.engine.link.reported("progress")]
    left = [report.pop("mine") for report in reports]
    assert left == sorted(left, reverse=True) and len(left) > 2 and left[-1] == 0
    assert not any(reports)


def test_an_engine_says_if_it_cannot_pace_or_take_tails(start):
    def unchunked(config):
        config.scheduler_config.disable_chunked_mm_input = True

    assert {FEATURE_PACING, FEATURE_TAILS} <= set(start().description.features)
    assert FEATURE_PACING not in start(edit=unchunked).description.features
    assert FEATURE_TAILS not in start("recurrent").description.features


@pytest.mark.parametrize(
    ("block", "tail", "head"),
    [(BLOCK, 2 * BLOCK, 5 * BLOCK), (2 * BLOCK, 2 * BLOCK, 6 * BLOCK), (BLOCK, 9999, 2 * BLOCK)],
)
def test_a_sink_computes_the_tail_that_its_source_leaves(engine, block, tail, head):
    p, d, length = (
        engine(block=2 * BLOCK if tail > 999 else BLOCK),
        engine(block=block),
        7 * BLOCK + 9,
    )
    transfer = Transfer(p, d, fresh(length), tail=tail)
    assert transfer.account == (0, head, 0)
    assert (transfer.computed, transfer.computed_on_decode) == (length, length - head)
    assert d.cached_tokens[transfer.id] == 0


def test_a_head_that_is_cut_off_or_already_cached_costs_only_time(engine):
    p, d, length = engine(), engine(), 7 * BLOCK
    cut = Transfer(p, d, fresh(length), cut=2 * BLOCK, tail=2 * BLOCK)
    assert cut.account == (0, 2 * BLOCK, 3 * BLOCK)
    warm(d, (prompt := fresh(length))[: 5 * BLOCK])
    assert Transfer(p, d, prompt, tail=3 * BLOCK).account == (5 * BLOCK, 0, 0)
