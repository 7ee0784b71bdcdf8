"""The GPU path's own logic, on CPU tensors. `tests/gpu` has the same on a real device."""

import contextlib
import functools
import threading
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.connector_pb2 import ChunkArrived, PullFailed
from kvrelay_connector.layout.ranges import LayerRanges, Ranges
from kvrelay_connector.memory.staging import StagedMemory
from kvrelay_connector.state.messages import Grant, Revoke, Settled, Stop
from tests.connector.devices import EarlyStream, FakeDevice, LateStream
from tests.connector.workers import LAYERS, chunk, load
from tests.kv_proxy import Cut, KvProxy

PIECE = 256
REMOTE, LOCAL = [9, 2], [5, 6]
CHUNK = chunk(0, 8, REMOTE)


@pytest.fixture
def staged(worker):
    def make(stream_kind=LateStream, lanes=2):
        device = FakeDevice(stream_kind)
        made = worker(staged=lambda tensors: StagedMemory(tensors, device, PIECE, lanes))
        made.device = device
        return made

    return make


def queue_step(p, piece, value):
    """As on a GPU, the hooks fire when each layer's kernel is queued, long before it runs."""
    p.apply([Grant("l", "secret", piece)])
    block_ids = torch.tensor(piece.blocks[0].block_ids)
    for index, layer in enumerate(p.blocks):
        p.device.engine.pending.append(functools.partial(layer.index_fill_, 0, block_ids, value))
        if index != 1:  # Some layers have no hook.
            p.publisher.layer_computed(index)
    p.publisher.finish_step()


def pause():
    """Long enough for a read that does not wait to do its damage. A sound one cannot fail here."""
    time.sleep(0.02)


@pytest.mark.parametrize("stream_kind", [LateStream, EarlyStream])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    slots=st.lists(st.integers(0, 19), unique=True),
    length=st.sampled_from([1, 24, 64, 100, 512, 768]),
    gap=st.sampled_from([0, 8, 64]),
    offset=st.integers(0, 70),
)
def test_staging_moves_what_plain_indexing_names(stream_kind, slots, length, gap, offset):
    with torch.inference_mode():
        source, target = torch.randint(256, (2, offset + 20 * (length + gap)), dtype=torch.uint8)
    starts = [slot * (length + gap) for slot in slots]
    named = [offset + start + byte for start in starts for byte in range(length)]
    expected = target.clone()
    expected[named] = source[named]
    wire = bytearray()

    def fill(segments):
        for segment in segments:
            segment[:] = wire[: len(segment)]
            del wire[: len(segment)]

    ranges = Ranges(starts, length)
    with contextlib.closing(
        StagedMemory([source, target], FakeDevice(stream_kind), PIECE, lanes=1)
    ) as memory:
        memory.read(LayerRanges(0, 0, offset, ranges), lambda s: wire.extend(b"".join(s)), None)
        assert list(wire) == source[named].tolist()
        memory.write(LayerRanges(0, 1, offset, ranges), fill, None)
    assert torch.equal(target, expected)


class CountedCalls(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("direction", ["read", "write"])
def test_a_layer_of_32_mib_takes_few_calls_that_give_up_the_gil(direction):
    """This is a layer of 8,192 tokens of an 8B model, in a read that has already moved one."""
    block = 256 << 10
    layer = LayerRanges(0, 0, 0, Ranges(list(range(127 * block, -1, -block)), block))
    device, socket_calls = FakeDevice(EarlyStream), []
    cache = torch.empty(layer.size, dtype=torch.uint8)
    with contextlib.closing(StagedMemory([cache], device, lanes=1)) as memory:
        move = getattr(memory, direction)
        move(layer, lambda _: None, None)
        events = sum(stream.submitted for stream in device.streams)
        with CountedCalls() as torch_calls:
            move(layer, socket_calls.append, None)
    assert sum(len(segment) for [segment] in socket_calls) == 32 << 20
    assert (torch_calls.count, events, len(socket_calls)) == (4, 2, 2)


def test_many_reads_share_a_fixed_set_of_buffers(staged):
    p, d = staged(), staged()
    p.compute(CHUNK)
    targets = {str(n): [2 * n, 2 * n + 1] for n in range(6)}
    for name, block_ids in targets.items():
        d.apply([load(block_ids, name), p.order(CHUNK, transfer_id=name, checksum=True)])

    for _ in targets:
        settled = d.next(Settled)
        assert d.contents(targets[settled.transfer_id]) == p.contents(REMOTE)
    assert p.device.pinned_bytes == d.device.pinned_bytes == 2 * 2 * 2 * PIECE


def test_no_layer_is_read_before_its_kernel_has_run_though_two_steps_are_queued(staged, d):
    p, later = staged(), chunk(8, 16, [3, 12])
    queue_step(p, CHUNK, 1)
    queue_step(p, later, 2)
    d.apply([load([5, 6, 7, 8]), p.order(CHUNK, later)])
    for _ in range(LAYERS):
        pause()
        p.device.engine.run(1)

    # The first chunk does not wait for the second step, nor does it publish that step's layers.
    assert d.next(ChunkArrived).timeline.end_token == 8
    pause()
    p.device.engine.run(LAYERS)
    assert d.next(Settled).arrived_tokens == 16
    assert d.contents([5, 6, 7, 8]) == [bytes([1] * 2000 + [2] * 2000)] * LAYERS


def test_a_revocation_does_not_queue_behind_the_device(staged, d):
    p = staged()
    queue_step(p, CHUNK, 1)
    p.apply([Revoke("l")])
    d.apply([load(LOCAL), p.order(CHUNK)])
    assert d.next(PullFailed).failure.reason == types.FAILURE_REASON_LEASE_LAPSED
    p.device.engine.run(LAYERS)


def test_a_step_that_nobody_reads_records_no_event(staged):
    p = staged()
    before = p.device.marks
    p.publisher.layer_computed(0)
    p.publisher.finish_step()
    assert (p.device.marks, p.publisher.layers_computed) == (before, 1)


def test_a_pull_waits_for_a_running_step_that_still_writes_to_its_blocks(staged, p):
    d = staged(EarlyStream)
    d.device.engine.pending.append(d.blocks[0].zero_)
    p.compute(CHUNK)
    d.apply([load(LOCAL), p.order(CHUNK)])
    pause()
    d.device.engine.run(1)
    d.next(Settled)
    assert d.contents(LOCAL) == p.contents(REMOTE)


def test_a_cut_leaves_no_copy_pending_and_frees_its_buffers(staged, p, proxy):
    def cut(passing):
        raise Cut

    d, proxy.rule = staged(lanes=1), cut
    p.compute(CHUNK)
    d.apply([load(LOCAL), p.order(CHUNK, via=proxy.address)])
    d.next(PullFailed)
    assert sum(stream.submitted for stream in d.device.streams) > 0
    assert not any(stream.pending for stream in d.device.streams)

    d.apply([p.order(CHUNK, attempt=2)])
    d.next(Settled)
    assert d.contents(LOCAL) == p.contents(REMOTE)


def test_a_read_that_waits_for_buffers_is_kept_alive_and_can_be_stopped(staged):
    p, d = staged(lanes=1), staged(lanes=1)
    p.compute(CHUNK)
    announced = threading.Event()
    with contextlib.closing(KvProxy(p.address)) as proxy, d._memory._inbound.take(None):
        proxy.rule = lambda _: announced.set()
        with p._memory._outbound.take(None):
            d.apply([load(LOCAL), p.order(CHUNK, via=proxy.address, silence_timeout=600)])
            assert proxy.waiting.wait(30) and not announced.is_set()
        assert announced.wait(30)
        d.apply([Stop("t")])
        assert d.next(Settled).arrived_tokens == 0


def test_a_checksum_does_not_wait_behind_the_readers_own_sends(staged, p):
    """Or two instances that prefill for each other could each wait for the other to receive."""
    d = staged(lanes=1)
    p.compute(CHUNK)
    with d._memory._outbound.take(None):
        d.apply([load(LOCAL), p.order(CHUNK, checksum=True)])
        assert d.next(Settled).arrived_tokens == 8
