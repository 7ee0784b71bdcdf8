"""Calls between a rank and workers: answers, overlap, batching, failures and bad input."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from kvrelay.v1.experts_pb2 import (
    CallerFrame,
    ExpertCall,
    ExpertHello,
    ExpertMap,
    ExpertReplica,
    ExpertShard,
    ExpertWelcome,
    WorkerFrame,
)
from kvrelay_connector.transport.connection import wrap
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_experts.wire import FFN_PROTOCOL_VERSION, Batch
from tests.certificates import issue_certificates
from tests.experts.rig import (
    FINGERPRINT,
    HIDDEN,
    TOP_K,
    WHOLE,
    Rig,
    exchange,
    expected,
    routed,
    until,
)
from tests.project.tools import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


@pytest.fixture
def threads():
    executor = ThreadPoolExecutor(8)
    yield executor
    executor.shutdown(wait=False)


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("tokens", "count"), [(1, 1), (1, 3), (10, 3), (20_000, 2)])
def test_the_answer_is_the_experts_own(rig, tokens, count, dtype):
    dtype = getattr(torch, dtype)
    worker, batch = rig.worker(dtype=dtype), routed(tokens, dtype)
    client = rig.client(micro_batches=count)
    assert exchange(client, batch, count).equal(expected(batch))
    assert max(size for _, size in worker.experts.batches) <= worker.experts.max_tokens
    usage = client.take_usage()
    assert (usage.calls, usage.tokens, dict(usage.retries)) == (min(tokens, count), tokens, {})


def test_calls_work_under_mutual_tls(rig, tmp_path):
    rig.credentials = ClusterCredentials(tls=issue_certificates(tmp_path))
    rig.worker()
    batch = routed(1000)
    assert exchange(rig.client(micro_batches=2), batch, 2).equal(expected(batch))


def test_each_layer_goes_to_all_of_its_slices_and_nowhere_else(rig):
    for index in range(4):
        rig.worker(ExpertShard(index=index, layers=["ab"[index // 2]], slice=index % 2, slices=2))
    batch = routed(5)
    assert exchange(rig.client(), batch, layer="b").equal(expected(batch))
    assert [w.experts.batches for w in rig.workers] == [[], [], [("b", 5)], [("b", 5)]]


def test_rows_that_only_pad_a_batch_come_back_as_zeros(rig):
    rig.worker()
    batch = routed(3)
    batch.ids[2] = -1
    sent = Batch.in_host_memory(batch.hidden, batch.weights, batch.ids.long())
    output = exchange(rig.client(), sent)
    assert output[:2].equal(expected(batch)[:2]) and not output[2].any()


def test_micro_batches_and_the_shared_experts_run_concurrently(rig):
    together = threading.Barrier(4, timeout=20)
    for _ in range(3):
        rig.worker().experts.hook = together.wait
    batch = routed(9)
    output = exchange(rig.client(micro_batches=3), batch, 3, while_waiting=together.wait)
    assert output.equal(expected(batch))


def test_waiting_calls_for_one_layer_share_a_batch(rig, threads, gate):
    worker = rig.worker()
    worker.experts.hook = gate.wait
    asked = []
    for layer, tokens in (("a", 1), ("a", 2), ("b", 4), ("a", 8), ("a", 60)):
        batch, arrived = routed(tokens), worker.executor.last_call
        asked.append((batch, threads.submit(exchange, rig.client(), batch, layer=layer)))
        until(lambda since=arrived: worker.executor.last_call > since and worker.experts.batches)
    gate.set()
    assert all(answer.result(30).equal(expected(batch)) for batch, answer in asked)
    assert worker.experts.batches == [("a", 1), ("a", 10), ("b", 4), ("a", 60)]
    assert (worker.metric("calls_total"), worker.metric("batches_total")) == (5, 4)


@pytest.mark.parametrize(("cores", "threads_used"), [(1, 2), (2, 1)])
def test_a_quick_call_skips_the_queue_unless_torch_has_several_threads(
    rig, monkeypatch, cores, threads_used
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    monkeypatch.setattr("kvrelay_experts.worker.executor._QUICK_SECONDS", 60)
    worker, used = rig.worker(), []
    worker.experts.hook = lambda: used.append(threading.current_thread())
    client = rig.client()
    for tokens in (2, 2, 3):
        until(lambda: not worker.executor._compute_lock.locked())
        batch = routed(tokens)
        assert exchange(client, batch).equal(expected(batch))
    assert len(set(used)) == threads_used and used[0] is used[2]
    assert worker.metric("tokens_total") == 7


def test_a_slow_call_outlives_the_timeout_and_the_deadline(rig):
    rig.worker().experts.hook = lambda: time.sleep(1.5)
    client, batch, outages = rig.client(timeout=1, deadline=1.2), routed(2), []
    client.on_outage_change = lambda: outages.append(client.outage)
    assert exchange(client, batch).equal(expected(batch))
    assert not client.take_usage().retries and not outages


@pytest.mark.parametrize(("fault", "cause"), [("dies", "link"), ("raises", "refused")])
@pytest.mark.parametrize("slices", [1, 2])
def test_a_call_that_fails_is_repeated_on_a_replica(rig, fault, cause, slices):
    for index in (*range(slices), slices - 1):
        victim = rig.worker(ExpertShard(index=index, layers=["a"], slice=index, slices=slices))
    victim.experts.hook = victim.close if fault == "dies" else lambda: 1 / 0
    client, batch, shared = rig.client(micro_batches=4), routed(8), []
    assert exchange(client, batch, 4, while_waiting=lambda: shared.append(1)).equal(expected(batch))
    assert set(client.take_usage().retries) == {cause} and shared == [1]


@pytest.mark.parametrize("tokens", [2, 600_000], ids=["in receiving", "in sending"])
def test_a_call_to_a_frozen_worker_times_out(rig, threads, tokens, monkeypatch):
    monkeypatch.setattr("kvrelay_experts.wire.MAX_CALL_TOKENS", tokens)
    frozen = rig.enter_context(socket.create_server(("127.0.0.1", 0)))

    def welcome_and_freeze():
        while True:
            connection = rig.enter_context(closing(wrap(frozen.accept()[0])))
            connection.send(WorkerFrame(welcome=ExpertWelcome()))

    threads.submit(welcome_and_freeze)
    address = f"127.0.0.1:{frozen.getsockname()[1]}"
    entry, healthy = ExpertReplica(id="frozen", address=address, shard=WHOLE), rig.worker()
    healthy.experts.max_tokens = tokens
    client, batch = rig.client(entry, healthy.entry, micro_batches=2, timeout=0.5), routed(tokens)
    frozen.shutdown(socket.SHUT_RDWR)
    assert exchange(client, batch, 2).equal(expected(batch))
    assert set(client.take_usage().retries) == {"timeout"}


def test_with_no_replica_a_call_declares_an_outage_and_waits_for_one(rig, threads):
    last, batch = rig.worker(), routed(4)
    client = rig.client(deadline=0.3)
    last.close()
    answer = threads.submit(exchange, client, batch)
    until(lambda: client.outage)
    assert client.outage.startswith("no FFN worker has answered for a in 0.3 s (f0 failed: ")
    assert not answer.done()
    client.update(ExpertMap(replicas=[rig.worker().entry]))
    assert answer.result(30).equal(expected(batch)) and not client.outage


def test_silent_replicas_do_not_put_off_the_outage_or_its_report(rig, threads, gate, monkeypatch):
    without_keep_alives = "kvrelay_experts.worker.server._await_answer"
    monkeypatch.setattr(without_keep_alives, lambda answer, *_: answer.result())
    for _ in range(8):
        rig.worker().experts.hook = gate.wait
    client, batch, declared = rig.client(micro_batches=8, timeout=0.3, deadline=0.5), routed(8), []
    client.on_outage_change = lambda: declared.append(threads.submit(client.take_usage).result(30))
    answer = threads.submit(exchange, client, batch, 8)
    until(lambda: declared)
    gate.set()
    assert declared[0].retries["timeout"] <= 2
    assert answer.result(30).equal(expected(batch))


@pytest.mark.parametrize("fault", ["on one batch", "times in a row"])
def test_a_kernel_that_hangs_or_always_fails_says_so(rig, threads, gate, monkeypatch, fault):
    monkeypatch.setattr("kvrelay_experts.worker.executor.MAX_FAILURES_IN_A_ROW", 2)
    worker, batch = rig.worker(), routed(2)
    if fault == "on one batch":
        monkeypatch.setattr("kvrelay_experts.worker.executor.MAX_BATCH_SECONDS", 0.1)
    worker.experts.hook = gate.wait if fault == "on one batch" else lambda: gate.is_set() or 1 / 0
    assert not worker.executor.fault
    answer = threads.submit(exchange, rig.client(), batch)
    until(lambda: fault in worker.executor.fault)
    gate.set()
    assert answer.result(30).equal(expected(batch)) and not worker.executor.fault


def test_a_worker_that_keeps_failing_is_an_outage_too(rig, threads):
    worker, batch = rig.worker(), routed(4)
    worker.experts.hook = lambda: 1 / 0
    client = rig.client(timeout=0.5, deadline=0.7)
    answer = threads.submit(exchange, client, batch)
    until(lambda: client.outage)
    assert "f0 refused: the kernel failed: division by zero" in client.outage
    worker.experts.hook = lambda: None
    assert answer.result(30).equal(expected(batch))


@pytest.mark.parametrize("wrong", ["weights", "shard"])
def test_a_worker_that_is_not_what_the_map_says_is_never_used(rig, threads, wrong):
    if wrong == "weights":
        impostor = rig.worker(fingerprint={"weights": "other"})
    else:
        impostor = rig.worker(ExpertShard(layers=["a", "b"], slices=2))
        impostor.entry.shard.CopyFrom(WHOLE)
    client, batch = rig.client(connected=False, deadline=0.1), routed(4)
    until(lambda: impostor.metric("refusals_total") >= 2)
    answer = threads.submit(exchange, client, batch)
    until(lambda: client.outage)
    assert {"weights": "weights is other", "shard": "does not hold shard 0"}[wrong] in client.outage
    client.update(ExpertMap(replicas=[impostor.entry, rig.worker().entry]))
    assert answer.result(30).equal(expected(batch)) and not impostor.experts.batches


def test_a_worker_that_has_been_given_another_shard_refuses_its_old_callers(rig):
    moved, _ = rig.worker(), rig.worker()
    client, batch = rig.client(micro_batches=2), routed(4)
    moved.executor.assign(ExpertShard(index=1, layers=["a"], slice=1, slices=2))
    until(lambda: moved.executor.served)
    assert exchange(client, batch, 2).equal(expected(batch)) and not moved.experts.batches


def test_a_rank_disconnects_from_a_worker_that_leaves_its_map(rig):
    worker = rig.worker()
    client = rig.client(micro_batches=3)
    assert worker.server.connections == 3
    client.update(ExpertMap())
    until(lambda: worker.server.connections == 0)


@pytest.mark.parametrize(
    ("hello", "call", "expert", "cause"),
    [
        ({"cluster_token": ""}, None, 0, "the cluster token is missing or wrong"),
        ({"protocol_version": 99}, None, 0, "not 99"),
        ({"fingerprint": {}}, None, 0, "this worker's weights is w, and the caller's is None"),
        ({}, {"layer": "z"}, None, "no layer 'z'"),
        ({}, {"tokens": 0}, None, "1 to 32768 tokens, not 0"),
        ({}, {"tokens": 2**32 - 1}, None, "1 to 32768 tokens, not 4294967295"),
        ({}, {"hidden_size": 8}, None, "the hidden size is 16, not 8"),
        ({}, {"top_k": 3}, None, "2 experts, not 3"),
        ({}, {}, 4, "the experts are 0 to 3, and 4 is chosen"),
        ({}, {}, -1, "the experts are 0 to 3, and -1 is chosen"),
    ],
)
def test_bad_input_is_refused_before_the_kernel_sees_it(rig, hello, call, expert, cause):
    worker, batch = rig.worker(), routed(2)
    good = {"protocol_version": FFN_PROTOCOL_VERSION, "cluster_token": "sesame", "shard": WHOLE}
    with closing(wrap(socket.create_connection(worker.listener.getsockname()))) as connection:
        connection.set_silence_timeout(30)
        hello = ExpertHello(**good | {"fingerprint": FINGERPRINT} | hello)
        connection.send(CallerFrame(hello=hello))
        if call is not None:
            assert connection.receive(WorkerFrame).HasField("welcome")
            fields = {"layer": "a", "tokens": 2, "hidden_size": HIDDEN, "top_k": TOP_K} | call
            bad = routed(2)
            bad.ids[1, 1] = expert or 0
            connection.send(
                CallerFrame(call=ExpertCall(**fields)), bad.segments() if expert else ()
            )
        assert cause in connection.receive(WorkerFrame).refusal
    assert not worker.experts.batches
    assert exchange(rig.client(), batch).equal(expected(batch))


def test_a_sampled_exchange_is_traced_into_its_workers_with_its_retries(rig):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    rig.tracer = provider.get_tracer("test")
    _, dead = rig.worker(), rig.worker()
    client = rig.client(micro_batches=2)
    dead.close()
    until(lambda: dead.server.connections == 0)
    exchange(client, routed(4), 2)
    until(lambda: len(exporter.get_finished_spans()) == 4)
    *children, root = sorted(exporter.get_finished_spans(), key=lambda span: span.parent is None)
    assert (root.name, root.attributes["kvrelay.micro_batches"]) == ("experts.exchange", 2)
    assert sorted(span.name for span in children) == ["experts.retry", "ffn.call", "ffn.call"]
    assert {span.parent.span_id for span in children} == {root.context.span_id}


def test_the_docs_list_every_metric_of_a_worker(rig):
    page = (ROOT / "docs" / "experts.md").read_text()
    ours = [m for m in rig.worker().metrics.registry.collect() if m.name.startswith("kvrelay")]
    assert ours and [metric.name for metric in ours if f"`{metric.name}" not in page] == []
