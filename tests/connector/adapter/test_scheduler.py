"""The connector under vLLM's own scheduler, stepped by hand into corners that are rare in a run."""

from collections import Counter

import pytest

from kvrelay.v1 import connector_pb2 as pb
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.kv_pb2 import Read
from kvrelay_connector.state.messages import Begin, Grant, Progress, Settled
from kvrelay_connector.state.prompt import Prompt
from kvrelay_core.engine_config import PrefixKeys, Ticket
from kvrelay_core.timing import Timings
from tests.connector.families import BLOCK
from tests.connector.transfers import pull_order
from tests.engines.processes import eventually

pytestmark = [pytest.mark.slow, pytest.mark.every_release]

POOL = 8
PREFILL = Ticket("prefill", "t", "l", "secret").to_params()
DECODE = Ticket("decode", "other").to_params()
RELEASE = pb.Command(release=pb.Release(lease_id="l"))


def granted(instructions):
    chunks = [i.chunk for i in instructions if isinstance(i, Grant)]
    return [(c.start_token, c.end_token, list(c.blocks[0].block_ids)) for c in chunks]


def order_for(tokens):
    digest = Prompt.of([7] * tokens).digest
    return pb.Command(pull_order=pb.PullOrder(transfer_id="other", attempt=1, prompt_digest=digest))


def run(engine, steps):
    instructions = [instruction for _ in range(steps) for instruction in engine.step()]
    engine.settle()
    return instructions


def test_a_preempted_prefill_keeps_what_it_announced(engine):
    p = engine(pool=POOL)
    request = p.add("leg", 3 * BLOCK, params=PREFILL)
    [(_, end, first_blocks)] = granted(p.step())
    assert end == 2 * BLOCK

    p.preempt(request)
    assert [p.pool.blocks[block].ref_cnt for block in first_blocks] == [1, 1]
    p.pool.evict_blocks(set(first_blocks))

    assert granted(p.step()) == []
    [(start, end, [last_block])] = granted(run(p, 1))
    assert (start, end) == (2 * BLOCK, 3 * BLOCK) and last_block not in first_blocks
    run(p, 2)
    assert request.is_finished() and p.used_blocks == 3

    assert not p.idle  # Or the engine would sleep, and never unpin.
    p.link.command(RELEASE)
    run(p, 1)
    assert p.used_blocks == 0 and p.idle


@pytest.mark.parametrize(("family", "caching"), [("full", False), ("recurrent", True)])
def test_a_prefill_that_cannot_resume_in_its_pins_gives_them_up(engine, family, caching):
    p = engine(family, caching=caching, pool=POOL if family == "full" else 20)
    request = p.add("leg", 7 * BLOCK, params=PREFILL)
    p.step()
    p.preempt(request)
    run(p, 8)
    assert request.is_finished() and p.used_blocks == 0
    [ended] = p.link.reported("lease_ended")
    assert ended.failure.detail.startswith(f"preempted after {2 * BLOCK}")


def test_a_load_is_not_locked_out_by_pins_and_a_stream_that_has_grown(engine):
    """The pins wait for another engine, which is in the same state and waits for this load."""
    both = engine(pool=POOL, caching=False)
    both.add("leg", 4 * BLOCK, params=PREFILL)
    stream = both.add("stream", BLOCK, max_tokens=5 * BLOCK)
    while both.used_blocks < POOL:
        both.step()
    both.add("load", 2 * BLOCK, params=DECODE)
    both.link.command(order_for(2 * BLOCK))

    instructions = run(both, 2 * BLOCK)
    assert stream.num_preemptions == 1
    assert [i.request_id for i in instructions if isinstance(i, Begin)] == ["load"]


def test_the_first_lease_after_a_quiet_time_follows_the_current_timings(engine):
    p = engine()
    p.link.timings = Timings(lease_duration=0)
    p.add("leg", BLOCK, params=PREFILL)
    assert granted(p.step()) == []


def test_a_release_may_come_while_the_request_still_runs(engine):
    p = engine()
    request = p.add("leg", 3 * BLOCK, params=PREFILL)
    p.step()
    p.link.command(RELEASE)
    assert granted(run(p, 2)) == []
    assert request.is_finished() and p.used_blocks == 0


@pytest.mark.parametrize("family", ["full", "window", "recurrent"])
def test_an_aborted_load_gives_its_blocks_back_once_its_workers_have_stopped(engine, family):
    from vllm.v1.request import RequestStatus

    d = engine(family)
    d.add("load", 4 * BLOCK, params=DECODE)
    d.link.command(order_for(4 * BLOCK))
    run(d, 2)
    d.scheduler.finish_requests("load", RequestStatus.FINISHED_ABORTED)
    assert d.used_blocks >= 4

    run(d, 2)
    [finished] = d.link.reported("load_finished")
    assert finished.failure.reason == types.FAILURE_REASON_REQUEST_ENDED
    assert d.used_blocks == 0 and d.idle


def test_a_request_that_takes_no_kv_ends_its_load_with_the_reason(engine):
    d = engine()
    request = d.add("load", 3 * BLOCK, params=DECODE, skip_reading_prefix_cache=True)
    run(d, 2)
    [finished] = d.link.reported("load_finished")
    assert finished.failure.reason == types.FAILURE_REASON_NOT_TRANSFERABLE
    assert request.is_finished() and finished.tokens_recomputed == 3 * BLOCK


@pytest.mark.parametrize(("tokens", "sampling"), [(1, {}), (BLOCK, {"prompt_logprobs": 1})])
def test_a_prompt_that_cannot_spare_its_last_token_is_whole_and_matches_nothing(
    engine, tokens, sampling
):
    p = engine("recurrent")
    request = p.add("leg", tokens, params=PREFILL, **sampling)
    p.step()
    [announced] = p.link.reported("chunk_announced")
    assert request.num_prompt_tokens == tokens
    assert announced.prompt_digest != Prompt.of([7] * tokens).digest


def test_a_step_that_vllm_never_closes_lends_its_layers_to_no_later_one(engine):
    p = engine()
    p.add("leg", 4 * BLOCK, params=PREFILL)
    first, second = (p.scheduler.schedule().kv_connector_metadata for _ in range(2))
    connector = p.workers[0].connector
    connector.bind_connector_metadata(first)
    connector.save_kv_layer("model.layers.0.attn", None, None)
    connector.bind_connector_metadata(second)

    def readable(step):
        [grant] = step.instructions
        life, publisher = p.description.incarnation, connector._worker.publisher
        read = Read(lease_id="l", read_token="secret", incarnation=life, chunk=grant.chunk)
        reading = publisher.open(read, 0)
        return [publisher.wait_for_any(reading, [layer], 0) == layer for layer in (0, 1)]

    assert (readable(first), readable(second)) == ([True, True], [False, False])


def test_a_fault_in_a_hook_costs_the_transfer_and_not_the_engine(engine, monkeypatch):
    monkeypatch.setattr("kvrelay_connector.state.leases.Leases.announce", None)
    p = engine()
    request = p.add("leg", BLOCK, params=PREFILL)
    assert run(p, 1) == []
    assert request.is_finished()
    assert (len(p.link.reported("lease_ended")), p.link.reported("chunk_announced")) == (1, [])


@pytest.mark.parametrize("family", ["full", "window", "recurrent"])
def test_a_prefix_is_reported_for_as_long_as_it_is_cached(engine, family):
    p = engine(family, pool=24)
    prefix = PrefixKeys([11, 22], [2 * BLOCK, 4 * BLOCK], 4 * BLOCK + 5)
    p.add("first", 4 * BLOCK + 5, params=prefix.to_params())
    run(p, 5)
    # A recurrent model saves no state after two blocks, so a prompt could not resume there.
    keys = {22} if family == "recurrent" else {11, 22}
    assert set(p.link.cached_keys.take_update().stored) == keys

    for token in range(100, 108):
        p.add(f"later {token}", [token] * 4 * BLOCK)
        run(p, 4)
    assert set(p.link.cached_keys.take_update().evicted) == keys


def test_an_order_that_comes_between_steps_begins_its_load_in_the_next(engine):
    d = engine()
    d.add("load", 3 * BLOCK, params=DECODE)
    d.step()
    d.link.command(order_for(3 * BLOCK))
    assert isinstance(d.step()[0], Begin)


def test_polls_lose_no_result_and_name_a_settled_load_once(start):
    """The sink takes one step in all, so the second chunk's order goes straight to its worker."""
    p, d = start(), start()
    p.add("leg", 4 * BLOCK, params=PREFILL)
    d.add("load", 4 * BLOCK, params=Ticket("decode", "t").to_params())
    worker, finished = d.workers[0].connector, []
    for _ in range(2):
        p.schedule()
    first, second = (pull_order(p, chunk) for chunk in p.link.reported("chunk_announced"))
    d.link.command(first)
    d.step()

    def has_arrived(tokens):
        finished.extend(worker.get_transfer_results(set()).finished_recving)
        arrivals = [r for r in worker._unreported if isinstance(r, pb.ChunkArrived)]
        assert tokens in [arrival.timeline.end_token for arrival in arrivals]

    p.settle()
    eventually(lambda: has_arrived(2 * BLOCK), interval=0.001)
    d.link.command(second)
    eventually(lambda: has_arrived(4 * BLOCK), interval=0.001)
    has_arrived(4 * BLOCK)

    assert finished == ["load"]
    kinds = Counter(type(result) for result in worker.build_connector_worker_meta().results)
    assert kinds == {pb.ChunkArrived: 2, Progress: 1, Settled: 1}
    assert worker.build_connector_worker_meta() is None
