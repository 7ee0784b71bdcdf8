"""Sidecars that attach to an engine which they did not start."""

import contextlib
import signal

import psutil
import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay_core.engine_config import ConnectorConfig, Ticket
from tests.engines.answers import ask, ask_all, assert_equal, greedy, token_ids
from tests.engines.checks import assert_pulled
from tests.engines.fleet import Engine, metrics
from tests.engines.models import tiny_args, tiny_model
from tests.engines.processes import eventually, free_port, frozen

pytestmark = pytest.mark.engine


@pytest.mark.matrix
def test_an_engine_attached_later_gets_work_and_outlives_its_sidecar(fleet, plain):
    address = f"127.0.0.1:{free_port()}"
    config = ConnectorConfig(sidecar=address).kv_transfer_config()
    args = [*tiny_args(), "--kv-transfer-config", config]
    with contextlib.closing(Engine(fleet.folder / "late.log", tiny_model(), args)) as engine:
        late = fleet.attach("decode-late", engine, address)
        try:
            fleet.wait_ready()
            bodies = [greedy(token_ids(500, f"late {n}")) for n in range(9)]
            answers = ask_all([fleet["decode-0"].http], bodies)
            for body, answer in zip(bodies, answers, strict=True):
                assert_equal(answer, ask(plain.http, body))
                assert_pulled(fleet.transfer(answer), 500)
            assert late.id in {fleet.transfer(answer).decode for answer in answers}
            fleet.assert_clean()
            _pins_go_with_the_sidecar(engine, late)
        finally:
            fleet.remove(late)


def _pins_go_with_the_sidecar(engine, instance):
    def usage_is(pinned):
        counters = metrics(engine.http)
        assert counters["vllm:num_requests_running"] == 0
        assert (counters["vllm:kv_cache_usage_perc"] > 0) == pinned

    ticket = Ticket("prefill", "t", "l", "secret").to_params()
    with frozen([psutil.Process(instance.popen.pid)]):
        ask(engine.http, greedy(token_ids(500, "orphan"), 1, kv_transfer_params=ticket))
        eventually(lambda: usage_is(pinned=True))
        instance.signal(signal.SIGKILL)
    eventually(lambda: usage_is(pinned=False))


def test_an_engine_without_the_connector_is_named_and_gets_no_work(fleet, plain):
    bare = fleet.attach("decode-bare", plain, f"127.0.0.1:{free_port()}")

    def told():
        [record] = [record for record in fleet.records() if record.id == bare.id] or [None]
        assert record and "--kv-transfer-config" in record.detail
        assert record.state == types.INSTANCE_STATE_STARTING

    try:
        eventually(told)
    finally:
        fleet.remove(bare)
