"""A prefill and a decode engine of the tiny MoE model, sharing a pool of two replicas."""

import contextlib
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay_core.credentials import CLUSTER_TOKEN
from tests.engines.answers import STREAMED, ask, assert_equal, greedy, token_ids
from tests.engines.checks import assert_pulled
from tests.engines.elected import assert_disaggregating, elected, under_load, wait_for_term_after
from tests.engines.experts.pool import (
    CALLS,
    TOKENS,
    PooledFleet,
    check_alone,
    check_disaggregated,
    total,
)
from tests.engines.fleet import Engine, metrics
from tests.engines.models import BLOCK, TINY_LAYERS, tiny_args, tiny_model
from tests.engines.processes import eventually, family, frozen, killed

pytestmark = pytest.mark.engine

TIMEOUT, DEADLINE = 3, 4
RETRIES = "kvrelay_sidecar_expert_retries_total"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    log = tmp_path_factory.mktemp("plain") / "plain.log"
    with contextlib.closing(Engine(log, tiny_model("moe"), tiny_args())) as engine:
        yield engine


@pytest.fixture(scope="module")
def running_fleet(tmp_path_factory, plain):
    model, waits = tiny_model("moe"), ["--ffn-timeout", TIMEOUT, "--ffn-deadline", DEADLINE]
    fleet = PooledFleet(tmp_path_factory.mktemp("fleet"), {CLUSTER_TOKEN: "sesame"}, spare=True)
    with contextlib.closing(fleet):
        fleet.add_workers(2, model, tiny_args())
        by_token = ["--micro-batches", 3, "--split-by", "token"]
        by_request = ["--micro-batches", 2, "--split-by", "request"]
        fleet.attend("prefill-0", model, tiny_args(), *by_token, *waits)
        fleet.attend("decode-0", model, tiny_args(), *by_request, *waits)
        fleet.wait_ready()
        plain.wait_ready()
        yield fleet


@pytest.fixture
def fleet(running_fleet):
    yield running_fleet
    running_fleet.assert_clean()


def bodies(seed):
    return [greedy(token_ids(length, seed), 12) for length in (130, 257, 300, 700)]


def long_stream(seed):
    return greedy(token_ids(200, seed), 160, **STREAMED)


def once_under_way(action):
    """An `on_event` for `ask`."""
    pending = [action]
    return lambda answer: pending.pop()() if pending and len(answer.tokens) >= 3 else None


def assert_retried(instance, cause, before):
    def counted():
        assert metrics(instance.http)[f"{RETRIES}:{cause}"] > before[f"{RETRIES}:{cause}"]

    eventually(counted)


@pytest.mark.every_release(matrix=True)
def test_prefill_and_decode_share_one_pool(fleet, plain):
    growth = check_disaggregated(fleet, plain, bodies("shared"), TINY_LAYERS)
    assert all(worker[TOKENS] for worker in growth)


@pytest.mark.parametrize("name", ["prefill-0", "decode-0"], ids=["by token", "by request"])
@pytest.mark.every_release(matrix=True)
def test_a_batch_is_equal_however_it_is_split(fleet, plain, name):
    check_alone(fleet, plain, fleet[name], bodies(name), TINY_LAYERS)


@pytest.mark.parametrize(
    ("name", "calls"),
    [("prefill-0", 3), ("decode-0", 1)],
    ids=["token mode cuts a request", "request mode does not"],
)
@pytest.mark.every_release(matrix=True)
def test_where_a_prompt_is_cut(fleet, plain, name, calls):
    body = greedy(token_ids(100, f"cut {name}"), 1)
    growth = check_alone(fleet, plain, fleet[name], [body], TINY_LAYERS)
    assert total(growth)[CALLS] == calls * TINY_LAYERS


def test_request_mode_cuts_between_requests(fleet):
    steps = 150
    body = greedy([token_ids(20, f"between {n}") for n in range(4)], steps, logprobs=None)
    with fleet.counting() as growth, fleet["decode-0"].engine_http() as engine:
        assert engine.post("/v1/completions", json=body).status_code == 200
    # Two calls for a step of four requests, but for the few steps that some of them miss.
    assert 1.5 < total(growth)[TOKENS] / total(growth)[CALLS] * steps / (19 + steps) <= 2


def test_operators_see_the_pool(fleet):
    (pool,) = fleet.admin.status().expert_pools
    (shard,) = pool.shards
    assert (list(shard.ready), len(shard.shard.layers)) == (["ffn-0", "ffn-1"], TINY_LAYERS)
    assert (list(pool.attention), pool.gap) == (["decode-0", "prefill-0"], "")
    for worker in fleet.workers:
        record = worker.record
        assert (record.role, record.model) == (types.ROLE_FFN, tiny_model("moe"))
        assert record.engine_pid == worker.popen.pid
        assert worker.http.get("/health").status_code == 200


def test_a_drained_worker_gets_no_calls(fleet, plain):
    def is_drained():
        assert fleet.workers[0].record.state == types.INSTANCE_STATE_DRAINED

    with fleet.drained("ffn-0"):
        eventually(is_drained)
        growth = check_disaggregated(fleet, plain, bodies("drained")[:1], TINY_LAYERS)
    assert growth[0][CALLS] == 0


@pytest.mark.every_release(matrix=True)
def test_a_call_to_a_frozen_replica_is_repeated(fleet, plain):
    decode, body = fleet["decode-0"], long_stream("frozen")
    before = metrics(decode.http)
    with contextlib.ExitStack() as stack:
        freeze = frozen([psutil.Process(fleet.workers[0].popen.pid)])
        answer = ask(decode.http, body, once_under_way(lambda: stack.enter_context(freeze)))
    assert_equal(answer, ask(plain.http, body))
    assert_pulled(fleet.transfer(answer), 200)
    assert_retried(decode, "timeout", before)


def test_serving_survives_the_control_plane(fleet, plain):
    body = greedy(token_ids(300, "no control plane"))
    with killed(fleet.control), fleet.counting() as growth:
        answer = ask(fleet["decode-0"].http, body)
    assert_equal(answer, ask(plain.http, body))
    assert answer.headers["x-kvrelay-mode"] == "local"
    assert total(growth)[TOKENS]


@pytest.mark.matrix
def test_the_pool_follows_a_new_leader_and_fails_no_request(fleet, plain, tmp_path):
    def replaced(before):
        wait_for_term_after(fleet, before.term)
        fleet.wait_ready()
        assert_disaggregating(fleet, load)

    with elected(fleet, tmp_path) as planes:
        first = planes.settle()
        with under_load(fleet, plain) as load:
            planes.by_address[first.leader].signal(signal.SIGKILL)
            replaced(first)
            second = planes.settle()
            with frozen(family(planes.by_address[second.leader].popen.pid)):
                replaced(second)
            assert planes.settle().term > second.term
        check_disaggregated(fleet, plain, bodies("new leader")[:2], TINY_LAYERS)
    fleet.wait_ready()


@pytest.mark.matrix
def test_replicas_die_one_after_the_other_and_come_back(fleet, plain):
    decode, (first, last) = fleet["decode-0"], fleet.workers

    def kill_in_mid_call():
        first.popen.send_signal(signal.SIGSTOP)
        time.sleep(TIMEOUT / 5)
        first.signal(signal.SIGKILL)

    body, before = long_stream("one dies"), metrics(decode.http)
    answer = ask(decode.http, body, once_under_way(kill_in_mid_call))
    assert_equal(answer, ask(plain.http, body))
    assert fleet.transfer(answer).tokens_pulled == 200
    assert_retried(decode, "link", before)

    # With the last one gone, a stream ends with an error, and what came before that is right.
    body, endless = long_stream("both die"), greedy(token_ids(20, "endless"), 4000)
    with ThreadPoolExecutor() as threads:
        unstreamed = threads.submit(decode.http.post, "/v1/completions", json=endless)
        eventually(lambda: assert_running(decode))
        with decode.http.stream("POST", "/v1/completions", json=body) as response:
            lines = filter(None, response.iter_lines())
            events = [next(lines)]
            last.signal(signal.SIGKILL)
            died = time.monotonic()
            events += lines
            waited = time.monotonic() - died
        refused = [unstreamed.result(), decode.http.post("/v1/completions", json=body)]
    *chunks, error = (json.loads(e.removeprefix("data: ")) for e in events if "[DONE]" not in e)
    expected = ask(plain.http, body)
    tokens = [token for chunk in chunks for token in chunk["choices"][0]["logprobs"]["tokens"]]
    assert tokens and tokens == expected.tokens[: len(tokens)]
    for message in [error, *(response.json() for response in refused)]:
        assert "no FFN worker" in message["error"]["message"]
    assert [response.status_code for response in refused] == [503, 503]
    assert waited < DEADLINE + TIMEOUT, "the engine was given up only by some later timeout"

    # No engine restarts, which `wait_ready` would notice, and no cache has been spoilt.
    for worker in fleet.workers:
        worker.start()
    fleet.wait_ready()
    assert_equal(again := ask(decode.http, body), expected)
    assert_pulled(fleet.transfer(again), 200, cached=BLOCK)
    check_disaggregated(fleet, plain, bodies("resumed")[:2], TINY_LAYERS)


def assert_running(instance):
    assert instance.engine_metrics()["vllm:num_requests_running"]
