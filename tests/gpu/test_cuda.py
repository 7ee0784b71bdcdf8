"""Real connector workers on a real GPU. These need torch and no vLLM: `pytest tests/gpu`."""

import contextlib

import pytest
import torch

from kvrelay_connector.layout.ranges import LayerRanges, Ranges
from kvrelay_connector.memory.device import CudaDevice
from kvrelay_connector.memory.staging import StagedMemory
from kvrelay_connector.state.messages import Grant, Settled
from tests.connector.workers import LAYERS, Worker, chunk, load

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]

# A layer of two blocks is several staging pieces, the last of them short.
BLOCK_BYTES = 5 << 19
REMOTE, LOCAL = [3, 1], [0, 2]
CHUNK = chunk(0, 8, REMOTE)


@pytest.fixture(params=["tcp", "nixl"])
def transport(request):
    if request.param == "nixl":
        pytest.importorskip("nixl")
    return request.param


@pytest.fixture
def worker(transport):
    def start(device):
        made = Worker(blocks=4, block_bytes=BLOCK_BYTES, transport=transport, device=device)
        torch.cuda.synchronize()
        return stack.enter_context(contextlib.closing(made))

    with contextlib.ExitStack() as stack:
        yield start


def keep_busy():
    """Queue about a tenth of a second of work on the current stream."""
    torch.cuda._sleep(200_000_000)


@pytest.mark.parametrize(("source", "reader"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_only_the_named_blocks_change(worker, transport, source, reader):
    p, d = worker(source), worker(reader)
    others = d.contents([1, 3])
    p.compute(CHUNK)
    d.apply([load(LOCAL), p.order(CHUNK, transport=transport, checksum=True)])
    assert d.next(Settled).arrived_tokens == 8
    assert d.contents(LOCAL) == p.contents(REMOTE)
    assert d.contents([1, 3]) == others


def test_no_layer_is_read_before_its_kernel_has_run_though_two_steps_are_queued(worker, transport):
    p, d = worker("cuda"), worker("cuda")
    chunks = {3: chunk(0, 4, [3]), 1: chunk(4, 8, [1])}
    d.apply([load(LOCAL), p.order(*chunks.values(), transport=transport)])
    with torch.cuda.stream(torch.cuda.Stream()):  # vLLM does not use the default stream either.
        for block_id, piece in chunks.items():
            p.apply([Grant("l", "secret", piece)])
            for index, layer in enumerate(p.blocks):
                keep_busy()
                layer[block_id].fill_(block_id)
                if index != 1:  # Some layers have no hook.
                    p.publisher.layer_computed(index)
            p.publisher.finish_step()
        assert not torch.cuda.current_stream().query(), "a hook waited for the device"

    assert d.next(Settled).arrived_tokens == 8
    assert d.contents(LOCAL) == [bytes([3]) * BLOCK_BYTES + bytes([1]) * BLOCK_BYTES] * LAYERS


def test_a_pull_waits_for_a_running_step_that_still_writes_to_its_blocks(worker, transport):
    p, d = worker("cpu"), worker("cuda")
    p.compute(CHUNK)
    for layer in d.blocks:
        keep_busy()
        layer.zero_()
    d.apply([load(LOCAL), p.order(CHUNK, transport=transport)])
    d.next(Settled)
    torch.cuda.synchronize()
    assert d.contents(LOCAL) == p.contents(REMOTE)


@pytest.mark.parametrize(("length", "offset"), [(256, 0), (24, 3), (1 << 16, 512)])
def test_staging_moves_what_plain_indexing_names(length, offset):
    with torch.inference_mode():
        source, target = torch.randint(256, (2, 1 << 24), dtype=torch.uint8, device="cuda")
    starts = torch.randperm(len(source) // length - 8)[: (5 << 20) // length] * length
    named = (offset + starts[:, None] + torch.arange(length)).flatten().cuda()
    expected = target.clone()
    expected[named] = source[named]
    torch.cuda.synchronize()
    wire = []

    def fill(segments):
        segments[0][:] = wire.pop(0)

    ranges = Ranges(starts.tolist(), length)
    with contextlib.closing(StagedMemory([source, target], CudaDevice(source.device))) as memory:
        memory.read(LayerRanges(0, 0, offset, ranges), lambda s: wire.append(bytes(s[0])), None)
        memory.write(LayerRanges(0, 1, offset, ranges), fill, None)
    assert torch.equal(target, expected)
