"""The path that KV takes from a GPU to a socket and back, beside a thread that wants the GIL.

CPU tensors stand in for the device's, and its copies take no time. So this measures the limit that
Python and the sockets put on that path, and not a GPU.
"""

import ctypes
import functools
import multiprocessing
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.figures import Figure
from benchmarks.network import in_private_network
from benchmarks.transport import clear_the_way
from kvrelay.v1.kv_pb2 import Read
from kvrelay.v1.types_pb2 import BlockRun, Chunk
from kvrelay_connector.memory.host import HostMemory
from kvrelay_connector.memory.staging import LANES, PIECE_BYTES, StagedMemory
from kvrelay_connector.memory.tensors import KvCache
from kvrelay_connector.state.fetch import Fetch
from kvrelay_connector.state.messages import Grant
from kvrelay_connector.transport.dialer import Dialer
from kvrelay_connector.transport.reader import KvReader
from kvrelay_connector.worker.connector_worker import ConnectorWorker
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.timing import duration
from tests.connector.dense import dense_map
from tests.connector.devices import EarlyStream, FakeDevice

MIB = 1 << 20
ROUNDS = 7
# A layer of 8,192 tokens of Llama-3.1-8B on one GPU, in every other block of a pool.
LAYERS, BLOCKS, BLOCK_BYTES = 4, 128, 256 << 10
CHUNK = Chunk(end_token=BLOCKS, blocks=[BlockRun(block_ids=range(0, 2 * BLOCKS, 2))])
PIECES_MIB = (2, 4, 8, 16)
LANE_COUNTS = (1, 2, 4, 8)
READS_AT_ONCE = 8


class Launches(torch.overrides.TorchFunctionMode):
    """Turns each copy into what it costs a GPU's host: some microseconds without the GIL."""

    COPIES = (torch.index_select, torch.Tensor.copy_, torch.Tensor.index_copy_)
    SCRATCH = torch.empty(16 << 10)

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        return self.launch() if function in self.COPIES else function(*args, **(kwargs or {}))

    def launch(self):
        self.SCRATCH.zero_()


class InstantStream(EarlyStream):
    def submit(self, work):
        with Launches() as launches:
            event = super().submit(work)
        launches.launch()  # Recording the event.
        return event


class End:
    """One process's cache, and the thread that stands in for its engine."""

    def __init__(self, core):
        os.sched_setaffinity(0, {core})
        torch.set_num_threads(1)
        layers = [torch.ones(2 * BLOCKS * BLOCK_BYTES, dtype=torch.uint8) for _ in range(LAYERS)]
        self.cache = KvCache(dense_map(LAYERS, 1, BLOCK_BYTES), layers, {})
        self._busy = threading.Event()
        self._workers = []
        threading.Thread(target=self._hold_the_gil, daemon=True).start()

    def memory(self, piece_mib, lanes):
        if not piece_mib:
            return HostMemory(self.cache.allocations)
        return StagedMemory(
            self.cache.allocations, FakeDevice(InstantStream), piece_mib * MIB, lanes
        )

    def serve(self, piece_mib, lanes):
        listener = socket.create_server(("127.0.0.1", 0))
        worker = ConnectorWorker(
            self.cache,
            listener,
            ClusterCredentials(),
            incarnation="life",
            tp_rank=0,
            memory=self.memory(piece_mib, lanes),
        )
        worker.apply([Grant("lease", "token", CHUNK)])
        worker.publisher.finish_step()
        self._workers.append(worker)
        return f"127.0.0.1:{listener.getsockname()[1]}"

    def set_busy(self, busy):
        (self._busy.set if busy else self._busy.clear)()

    def _hold_the_gil(self):
        """Like a thread in pure Python, this gives up the GIL only when made to. It sleeps with
        it, so as not to take the core, of which a real engine's thread has its own."""
        sleep_with_the_gil = ctypes.PyDLL(None).usleep
        while self._busy.wait():
            while self._busy.is_set():
                sleep_with_the_gil(200)


def serve_calls(pipe, core):
    source = End(core)
    while True:
        name, args = pipe.recv()
        pipe.send(getattr(source, name)(*args))


def measure(reader, call):
    def contender(piece_mib, lanes=LANES, reads=1):
        """A function that moves the chunk `reads` times at once, and returns the GB/s."""
        address, cache = call("serve", piece_mib, lanes), reader.cache.map
        memory, dialer = reader.memory(piece_mib, lanes), Dialer(ClusterCredentials())
        kv = KvReader(cache, memory, dialer, "tcp", loopback=True)
        read = Read(lease_id="lease", read_token="token", incarnation="life", chunk=CHUNK)
        read.silence_timeout.CopyFrom(duration(30))
        threads = ThreadPoolExecutor(reads)

        def move():
            fetches = [Fetch("t", 1, address, read, cache.whole(CHUNK.blocks))] * reads
            start = time.perf_counter()
            size = sum(delivery.size for delivery in threads.map(kv.read, fetches))
            return size / 1e9 / (time.perf_counter() - start)

        move()
        return move

    def rounds(moves, busy):
        call("set_busy", busy)
        reader.set_busy(busy)
        rates = zip(*([move() for move in moves.values()] for _ in range(ROUNDS)), strict=True)
        call("set_busy", False)
        reader.set_busy(False)
        return dict(zip(moves, map(list, rates), strict=True))

    by_piece = {mib: contender(mib) for mib in (*PIECES_MIB, 0)}
    idle, busy = rounds(by_piece, busy=False), rounds(by_piece, busy=True)
    by_lanes = {n: contender(PIECE_BYTES // MIB, n, READS_AT_ONCE) for n in LANE_COUNTS}
    shared = rounds(by_lanes, busy=True)

    figures = []
    for mib in by_piece:
        row = f"pieces of {mib} MiB" if mib else "host memory, in place"
        figure = functools.partial(Figure, table="one read")
        gain = ratios(busy[mib], busy[PIECES_MIB[0]])
        target = 3 if mib * MIB == PIECE_BYTES else None
        figures += [
            figure(f"{row}: engines idle", "GB/s", idle[mib]),
            figure(f"{row}: engines busy", "GB/s", busy[mib]),
            figure(f"{row}: busy, beside 2 MiB", "times", gain, at_least=target),
        ]
    for lanes, rates in shared.items():
        figure = functools.partial(Figure, table=f"{READS_AT_ONCE} reads at once")
        figures += [
            figure(f"lanes each way, {lanes}: engines busy", "GB/s", rates),
            figure(f"lanes each way, {lanes}: beside one", "times", ratios(rates, shared[1])),
        ]
    return figures


def ratios(ours, theirs):
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def run(_logs):
    return in_private_network(run_unpaced)


def run_unpaced():
    clear_the_way()
    cores = sorted(os.sched_getaffinity(0))
    context = multiprocessing.get_context("spawn")
    pipe, their_pipe = context.Pipe()
    process = context.Process(target=serve_calls, args=(their_pipe, cores[-1]))
    process.start()
    their_pipe.close()

    def call(name, *args):
        pipe.send((name, args))
        return pipe.recv()

    try:
        return measure(End(cores[0]), call)
    finally:
        process.kill()
