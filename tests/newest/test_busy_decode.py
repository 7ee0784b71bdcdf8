"""How many of its own steps a busy decode engine takes to answer, beside vLLM's NixlConnector.

Both connectors run under vLLM's asynchronous scheduler and `ActiveKVConnector`, and move real
bytes. The decode engine is stepped as vLLM's core steps it: it schedules and launches one step, and
then waits for the output of the step before. All else happens during that wait and takes no time,
for either connector: the prefill, the messages, the router's second request and the transfer.

The count is of the outputs from the prefill's last layer up to the one with the first token. The
step in which that layer ends is one of them, so on average the wait is half a step less.
"""

import contextlib
import os
from unittest import mock

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker as nixl_worker
from vllm.platforms import current_platform

from benchmarks import pipeline
from kvrelay.v1 import connector_pb2 as pb
from kvrelay_connector.state.messages import Begin
from kvrelay_core.engine_config import Ticket
from tests.connector import conftest, stepped
from tests.connector.families import BLOCK
from tests.connector.transfers import fresh, pull_order
from tests.engines.models import ENGINE_ENV
from tests.engines.processes import eventually, free_port

pytestmark = pytest.mark.slow

engine_env, start = conftest.engine_env, conftest.start

STREAMS = 8
CHUNK = 2 * BLOCK


class BusyDecode:
    """Keeps an engine stepping for its streams, and rests while a step is on the device."""

    def __init__(self, engine):
        self.engine = engine
        for stream in range(STREAMS):
            engine.add(f"stream {stream}", fresh(4), max_tokens=4 * BLOCK)
        engine.schedule()
        engine.launch()
        self._launch_next()

    def step(self):
        """End the wait for one output, and return the requests that got a token in it."""
        answered = {answer.request_id for answer in self.engine.collect() if answer.new_token_ids}
        assert sum(name.startswith("stream") for name in answered) == STREAMS
        self._launch_next()
        return answered

    def steps_to_first_token(self, request_id, finish_reads):
        for steps in range(1, 20):
            finish_reads()
            if request_id in self.step():
                assert self.engine.computed[request_id] == 1, "it did not use the transferred KV"
                return steps
        raise AssertionError("no first token")

    def _launch_next(self):
        self.engine.schedule()
        self.engine.launch()


def kvrelay_steps(p, d, decode_steps_by_chunk):
    """The prefill engine takes as long over each chunk as so many of the decode engine's steps."""
    prompt, busy = fresh(CHUNK * len(decode_steps_by_chunk)), BusyDecode(d)
    p.add("r", prompt, params=Ticket("prefill", "t", "l", "secret").to_params())
    d.add("r", prompt, max_tokens=2, params=Ticket("decode", "t").to_params())
    for decode_steps in decode_steps_by_chunk:
        p.schedule()
        d.link.command(pull_order(p, p.link.reported("chunk_announced")[-1]))
        for _ in range(decode_steps):
            busy.step()
        p.settle()

    puller = d.workers[0].connector._worker.puller

    def reads_are_done():
        with puller._lock:
            assert all(pull.over for pull in puller._pulls._pulls.values())

    steps = busy.steps_to_first_token("r", lambda: eventually(reads_are_done, interval=0.001))
    assert d.link.reported("load_finished")[0].tokens_pulled == len(prompt)
    return steps


class NixlEngine(stepped.Engine):
    def __init__(self, role):
        def use_nixl(config):
            config.kv_transfer_config = KVTransferConfig(
                kv_connector="NixlConnector", kv_role=role, kv_buffer_device="cpu"
            )

        side_channel = {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        }
        with (
            mock.patch.dict(os.environ, side_channel),
            mock.patch.object(nixl_worker, "get_tensor_model_parallel_rank", lambda: 0),
            mock.patch.object(nixl_worker, "get_tensor_model_parallel_world_size", lambda: 1),
            # On a CPU it would pin this whole process to one core.
            mock.patch.object(type(current_platform), "discover_numa_topology", list, create=True),
        ):
            super().__init__(*stepped.toy(asynchronous=True, edit=use_nixl))

    def step(self):
        self.schedule()
        self.settle()

    def _shake_hands(self):
        ready = {(0, 0): self.workers[0].connector.get_handshake_metadata()}
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(ready)


def send_through_nixl(p, d, name, prompt):
    """Do what a router does: prefill, and then give the answer's parameters to the other engine."""
    p.add(name, prompt, params={"do_remote_decode": True})
    params = None
    while not params:
        p.schedule()
        p.launch()
        params = next((answer.kv_transfer_params for answer in p.collect()), None)
    p.step()  # This tells its worker of the lease.
    return d.add(name, prompt, max_tokens=2, params=params)


@pytest.fixture(scope="module")
def nixl_steps():
    """It does not begin before the prefill has ended, so the prefill's length does not matter."""
    with (
        mock.patch.dict(os.environ, ENGINE_ENV | {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp"}),
        contextlib.closing(NixlEngine("kv_producer")) as p,
        contextlib.closing(NixlEngine("kv_consumer")) as d,
    ):
        # The two shake hands during their first transfer, which is therefore not the one to count.
        first = send_through_nixl(p, d, "first", fresh(CHUNK))

        def is_answered():
            d.step()
            assert first.is_finished()

        eventually(is_answered, interval=0.001)

        worker, busy = d.workers[0].connector.connector_worker, BusyDecode(d)

        def reads_are_done():
            handles = [handle for read in worker._recving_transfers.values() for handle in read]
            assert all(worker.nixl_wrapper.check_xfer_state(h) == "DONE" for h in handles)

        send_through_nixl(p, d, "r", fresh(2 * CHUNK))
        return busy.steps_to_first_token("r", lambda: eventually(reads_are_done, interval=0.001))


@pytest.mark.parametrize(
    ("decode_steps_by_chunk", "fewer"),
    [([3, 3], 1), ([3, 0], 1), ([1], 1), ([0], 0)],
    ids=["long chunks", "a short last chunk", "a prefill of one step", "an instant prefill"],
)
def test_the_first_token_takes_no_more_steps_than_with_nixl(
    start, nixl_steps, decode_steps_by_chunk, fewer
):
    p, d = start(asynchronous=True), start(asynchronous=True)
    ours = kvrelay_steps(p, d, decode_steps_by_chunk)
    print(f"steps to the first token: kvrelay {ours}, NixlConnector {nixl_steps}")
    assert ours <= nixl_steps - fewer


def test_the_projection_assumes_the_counted_steps(start, nixl_steps):
    ours = kvrelay_steps(start(asynchronous=True), start(asynchronous=True), [3, 3])
    assert (ours, nixl_steps) == (pipeline.OUR_STEPS, pipeline.PEER_STEPS)


@pytest.mark.parametrize("limit", ["max_num_seqs", "max_num_scheduled_tokens"])
def test_a_full_engine_pulls_so_that_the_source_can_unpin(start, limit):
    p = start()
    d = start(
        asynchronous=True, edit=lambda config: setattr(config.scheduler_config, limit, STREAMS)
    )
    for stream in range(STREAMS):
        d.add(f"stream {stream}", fresh(1), max_tokens=4 * BLOCK)
    d.step()
    prompt = fresh(CHUNK)
    p.add("r", prompt, params=Ticket("prefill", "t", "l", "secret").to_params())
    request = d.add("r", prompt, params=Ticket("decode", "t").to_params())
    p.step()
    d.link.command(pull_order(p, *p.link.reported("chunk_announced")))
    assert isinstance(d.step()[0], Begin)

    def has_pulled():
        d.step()
        assert d.link.reported("load_finished") == [
            pb.LoadFinished(transfer_id="t", prompt_tokens=CHUNK, tokens_pulled=CHUNK)
        ]

    eventually(has_pulled, interval=0.01)
    assert len(d.scheduler.running) == STREAMS and request not in d.scheduler.running


def test_the_operators_limit_on_loads_is_kept(start):
    def limit(config):
        config.scheduler_config.max_num_inflight_kv_loads = 3

    assert start(edit=limit).scheduler.scheduler_config.max_num_inflight_kv_loads == 3
