"""The samples of an `n > 1` request on a stepped decode engine, for each family of models.

The toy model fails the test if any token reads a wrong byte, so these assert what was computed.
"""

import time

import pytest

from kvrelay.v1 import connector_pb2 as pb
from kvrelay_connector.state.messages import Copy
from kvrelay_core.engine_config import Ticket
from tests.connector.families import BLOCK
from tests.connector.transfers import fresh, pull_order, warm

pytestmark = [pytest.mark.slow, pytest.mark.every_release]

FAMILIES = ["full", "mla", "fp8", "window", "only windows", "recurrent", "only recurrent"]
FAMILIES += ["sparse", "chunked", "ring", "recurrent and ring"]
KINDS = ["full", "window", "recurrent"]
LONG = 7 * BLOCK - 3
CACHING = pytest.mark.parametrize("caching", [True, False], ids=["prefix cache", "no prefix cache"])


class Sampling:
    """Plays the gateway and the control plane for one prompt. It cuts the transfer at `cut`."""

    def __init__(self, p, d, clock, prompt, n=3, cut=None, answer_tokens=6):
        self._p, self._d, self._clock, self._prompt, self._cut = p, d, clock, prompt, cut
        self._id, self._answer_tokens = f"t{len(p.computed)}", answer_tokens
        self.samples, self.copies, self.loads_opened, self.finished = [], [], 0, None
        p.add(self._id, prompt, params=Ticket("prefill", self._id, self._id, "secret").to_params())
        for _ in range(n):
            self.add()

    def add(self, prompt=None):
        name, params = f"{len(self.samples)}_{self._id}", Ticket("decode", self._id).to_params()
        self.samples.append(self._d.add(name, prompt or self._prompt, self._answer_tokens, params))

    def run_until(self, condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            self.step()

    def step(self):
        self._p.step()
        self.copies += [copy for copy in self._d.step() if isinstance(copy, Copy)]
        for engine in (self._p, self._d):
            while engine.link.reports:
                self._relay(engine.link.reports.pop(0))
        time.sleep(0.0002)  # Lets the transport's threads run.

    def answer(self):
        """Run until every sample has answered, and return the prompt tokens that each computed."""
        self.run_until(lambda: all(sample.is_finished() for sample in self.samples))
        assert {sample.num_output_tokens for sample in self.samples} == {self._answer_tokens}
        self._clock.now += 1  # No further sample can arrive after this.
        self.assert_clean()
        return [self._d.computed[sample.request_id] for sample in self.samples]

    def abort(self, samples):
        from vllm.v1.request import RequestStatus

        names = [sample.request_id for sample in samples]
        self._d.scheduler.finish_requests(names, RequestStatus.FINISHED_ABORTED)

    def assert_clean(self):
        self.run_until(lambda: self._p.idle and self._d.idle)
        self._d.settle()
        assert self._d.used_blocks == 0

    def _relay(self, report):
        match report.WhichOneof("kind"):
            case "load_waiting":
                self.loads_opened += 1
            case "chunk_announced" if report.chunk_announced.chunk.end_token <= (self._cut or 1e9):
                self._d.link.command(pull_order(self._p, report.chunk_announced))
            case "chunk_arrived" if report.chunk_arrived.timeline.end_token == self._cut:
                self._d.link.command(pb.Command(abandon=pb.Abandon(transfer_id=self._id)))
            case "load_finished":
                self.finished = report.load_finished
                self._p.link.command(pb.Command(release=pb.Release(lease_id=self._id)))


@pytest.fixture
def sampling(engine, clock):
    def sampling(family, *, caching=False, decode=None, **options):
        p, d = engine(family, caching=caching), engine(family, caching=caching, **decode or {})
        return Sampling(p, d, clock, fresh(LONG), **options), d

    return sampling


@pytest.fixture
def warnings(monkeypatch):
    logged = []
    monkeypatch.setattr(
        "kvrelay_connector.adapter.samples.logger.warning",
        lambda text, *values: logged.append(text % values),
    )
    return logged


def one_at_a_time(config):
    config.scheduler_config.max_num_seqs = 1


@CACHING
@pytest.mark.parametrize("family", FAMILIES)
def test_each_sample_computes_less_than_a_block(engine, clock, family, caching):
    p, d = engine(family, caching=caching), engine(family, caching=caching)
    for length in (5 * BLOCK - 1, 5 * BLOCK, 5 * BLOCK + 1, 5 * BLOCK + 2, 5 * BLOCK + 20):
        request = Sampling(p, d, clock, fresh(length))
        first, *others = request.answer()
        assert first == 1
        assert max(others) < BLOCK if caching else others == [1, 1]
        assert (request.loads_opened, request.finished.tokens_recomputed) == (1, 0)


@pytest.mark.parametrize("family", KINDS)
def test_a_single_sample_is_neither_held_nor_copied(engine, clock, family):
    p, d = engine(family), engine(family)
    request = Sampling(p, d, clock, fresh(LONG), n=0)
    only = d.add("cmpl-1", request._prompt, 6, Ticket("decode", request._id).to_params())
    request.assert_clean()
    assert only.num_output_tokens == 6 and request.copies == []


@pytest.mark.parametrize(("family", "shared"), [("full", 6), ("window", 2), ("recurrent", 6)])
def test_a_copy_leaves_out_what_the_prefix_cache_shares(engine, clock, family, shared):
    """The window that ends with the sixth block was never pulled, so no sample resumes there."""

    def load_while_full(config):
        one_at_a_time(config)
        config.scheduler_config.max_num_inflight_kv_loads = 3

    p, d = engine(family), engine(family, edit=load_while_full)
    prompt = fresh(7 * BLOCK)
    warm(d, prompt[: 2 * BLOCK])
    d.add("in the way", BLOCK, max_tokens=5 * BLOCK)
    request = Sampling(p, d, clock, prompt)
    assert request.answer() == [1, 1, 1]
    assert request.finished.tokens_cached == 2 * BLOCK
    assert min(run.first_index for copy in request.copies for run in copy.copies) == shared


@pytest.mark.parametrize("family", FAMILIES)
def test_the_hold_outlives_the_first_sample_and_any_wait_in_a_busy_engine(sampling, clock, family):
    decode = {"edit": one_at_a_time}
    request, _ = sampling(family, decode=decode, n=4, answer_tokens=3 * BLOCK)
    request.run_until(lambda: request.samples[0].num_output_tokens)
    clock.now += 10_000
    assert request.answer() == [1] * 4


@pytest.mark.parametrize("family", ["full", "window"])
@pytest.mark.parametrize("speculation", ["ngram", "draft_model"])
def test_samples_that_speculate_get_a_copy_too(engine, clock, family, speculation):
    p, d = (engine(family, caching=False, speculation=speculation) for _ in range(2))
    assert Sampling(p, d, clock, fresh(5 * BLOCK)).answer() == [1, 1, 1]


@pytest.mark.parametrize("family", KINDS)
def test_a_prompt_from_two_pipeline_stages_is_copied(engine, clock, family):
    p, d = engine(family, caching=False, stages=2), engine(family, caching=False)
    assert Sampling(p, d, clock, fresh(LONG)).answer() == [1, 1, 1]


@pytest.mark.parametrize("family", KINDS)
def test_a_sample_that_arrives_after_the_first_has_answered_gets_a_copy(sampling, clock, family):
    request, d = sampling(family, n=1)
    for _ in range(2):
        request.run_until(request.samples[-1].is_finished)
        clock.now += 0.9
        request.step()
        assert not d.idle  # Otherwise the engine would sleep, and never end the hold.
        request.add()
    assert request.answer() == [1, 1, 1]
    assert request.loads_opened == 1


def test_a_request_with_another_prompt_gets_no_copy(sampling):
    request, _ = sampling("full", n=1)
    request.run_until(lambda: request.finished)
    request.add(fresh(LONG))
    request.run_until(lambda: request.loads_opened == 2)
    request._d.link.command(pb.Command(abandon=pb.Abandon(transfer_id=request._id)))
    assert request.answer() == [1, LONG]


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("moment", ["pulling", "holding", "copying"])
def test_an_abort_frees_every_block_without_a_wait(sampling, family, moment):
    request, d = sampling(family)
    reached = {
        "pulling": lambda: d.used_blocks,
        "holding": lambda: request.finished,
        "copying": lambda: any(copy.request_id for copy in request.copies),
    }
    request.run_until(reached[moment])
    request.abort(request.samples)
    request.assert_clean()


@pytest.mark.parametrize("family", KINDS)
def test_the_others_are_served_if_only_the_first_sample_is_aborted(sampling, family):
    request, _ = sampling(family)
    request.run_until(lambda: request.finished)
    request.abort([request.samples.pop(0)])
    assert request.answer() == [1, 1]


def test_a_pool_with_room_for_one_copy_serves_the_samples_in_turn(sampling, warnings):
    request, _ = sampling("full", decode={"pool": 14}, n=5, answer_tokens=2)
    assert request.answer() == [1] * 5
    assert warnings == []


@pytest.mark.parametrize(("family", "pool"), [("full", 9), ("window", 15), ("recurrent", 11)])
def test_a_hold_that_leaves_no_room_for_a_copy_lapses(sampling, clock, warnings, family, pool):
    request, d = sampling(family, decode={"pool": pool, "max_len": 8 * BLOCK})
    request.run_until(request.samples[0].is_finished)
    for _ in range(5):
        request.step()
    clock.now += d.link.timings.lease_duration - 1
    for _ in range(5):
        request.step()
    assert warnings == [] and not any(sample.is_finished() for sample in request.samples[1:])

    clock.now += 1
    first, *others = request.answer()
    assert first == 1 and min(others) >= LONG
    [warning] = warnings
    assert "2 of its samples compute it again" in warning


def test_a_hold_lapses_at_once_if_it_has_the_only_running_request_preempted(sampling, warnings):
    request, _ = sampling("full", decode={"pool": 14}, answer_tokens=6)
    first, *others = request.answer()
    assert first == 1 and min(others) >= LONG
    assert len(warnings) == 1


def test_without_a_block_to_save_the_state_in_the_others_compute(sampling, warnings):
    request, d = sampling("recurrent")
    request.run_until(lambda: d.used_blocks)
    taken = d.pool.get_new_blocks(d.pool.get_num_free_blocks())
    request.run_until(lambda: request.finished)
    d.pool.free_blocks(taken)
    assert request.answer() == [1, LONG, LONG]
    [warning] = warnings
    assert "no block is free" in warning


@pytest.mark.parametrize("family", FAMILIES)
def test_after_a_cut_each_sample_has_what_the_first_could_keep(sampling, family):
    request, _ = sampling(family, cut=4 * BLOCK)
    kept = 4 * BLOCK if family in ("full", "mla", "fp8", "sparse") else 0
    assert request.answer() == [LONG - kept] * 3


@pytest.mark.parametrize("family", KINDS)
def test_after_a_copy_has_failed_the_others_compute(sampling, monkeypatch, family):
    """Only the first copy fails. For a recurrent model, that is the one that saves the state."""
    from kvrelay_connector.worker import copier

    def fail_once(*_):
        monkeypatch.setattr(copier, "copy_blocks", working)
        raise MemoryError

    working = copier.copy_blocks
    monkeypatch.setattr(copier, "copy_blocks", fail_once)
    request, _ = sampling(family)
    assert request.answer() == [1, LONG, LONG]
