"""The TCP transport beside a bare sendmsg/recvmsg_into loop, between two processes."""

import mmap
import multiprocessing
import os
import random
import socket
import time
import zlib
from pathlib import Path

from benchmarks.figures import Figure, percent
from kvrelay.v1.kv_pb2 import Read
from kvrelay.v1.types_pb2 import BlockRun, Chunk
from kvrelay_connector.layout import LayerMemory, Layout, segments_by_layer
from kvrelay_connector.messages import Grant
from kvrelay_connector.transport.base import Fetch
from kvrelay_connector.transport.tcp_reader import TcpReader
from kvrelay_connector.worker.half import WorkerHalf
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.timing import duration

MIB = 1 << 20
LAYERS, POOL, BLOCK_BYTES = 32, 1024, 64 << 10
ROUNDS = 101


def allocate():
    """Page-aligned, as KV caches are. A bytearray's offset slows the kernel's copy unevenly."""
    layout, size = Layout(BLOCK_BYTES, (0,), BLOCK_BYTES), POOL * BLOCK_BYTES
    noise = memoryview(os.urandom(size + LAYERS))
    memory = [memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE)) for _ in range(LAYERS)]
    for n, layer in enumerate(memory):
        layer[:] = noise[n : n + size]
    return [LayerMemory(layer, layout) for layer in memory]


def scattered(mib, side):
    """Every other block at most, so that no two join into one segment."""
    return random.Random(side).sample(range(0, POOL, 2), mib * MIB // (LAYERS * BLOCK_BYTES))


def chunk_of(mib):
    block_ids = scattered(mib, "source")
    return Chunk(end_token=len(block_ids), blocks=[BlockRun(block_ids=block_ids)])


def crc(memory, block_ids):
    return [zlib.crc32(b"".join(layer)) for layer in segments_by_layer(memory, block_ids)]


def bare_loop(call, layers):
    for segments in layers:
        while segments:
            size = call(segments)
            whole = 0
            while whole < len(segments) and size >= len(segments[whole]):
                size -= len(segments[whole])
                whole += 1
            segments = segments[whole:]
            if size:
                segments[0] = segments[0][size:]


def reset_peak_memory():
    Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


def peak_memory():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def source(pipe, listener, bare, core):
    os.sched_setaffinity(0, {core})
    memory = allocate()
    half = WorkerHalf(
        memory, listener, ClusterCredentials(), incarnation="life", tp_rank=0, block_size=1
    )
    half.follow(Grant(str(mib), "token", chunk_of(mib)) for mib in (256, 1024))
    half.publisher.finish_step()
    block_ids = scattered(256, "source")
    layers = list(segments_by_layer(memory, block_ids))
    pipe.send(crc(memory, block_ids))
    while (order := pipe.recv()) is not None:
        if order == "bare":
            bare_loop(bare.sendmsg, layers)
        else:
            pipe.send(order())


def connected_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        far, _ = listener.accept()
    far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return near, far


def measure(pipe, address, bare):
    memory, sent = allocate(), pipe.recv()
    reader = TcpReader(memory, ClusterCredentials())
    block_ids = scattered(256, "reader")
    layers = list(segments_by_layer(memory, block_ids))

    def ours(mib=256):
        read = Read(lease_id=str(mib), read_token="token", incarnation="life", chunk=chunk_of(mib))
        read.silence_timeout.CopyFrom(duration(30))
        reader.read(Fetch("t", 1, address, read, scattered(mib, "reader")))

    def theirs():
        pipe.send("bare")
        bare_loop(lambda segments: bare.recvmsg_into(segments, 0, socket.MSG_WAITALL)[0], layers)

    def on_both_sides(function):
        pipe.send(function)
        return function() + pipe.recv()

    for move in (ours, theirs):
        for segment in (segment for segments in layers for segment in segments):
            segment[:] = bytes(BLOCK_BYTES)
        move()
        assert crc(memory, block_ids) == sent, "the wrong bytes arrived"

    rates = {ours: [], theirs: []}
    for _ in range(ROUNDS):
        for move, samples in rates.items():
            start = time.perf_counter()
            move()
            samples.append(256 * MIB / 1e9 / (time.perf_counter() - start))
    figures = [
        Figure("kvrelay, 256 MiB in scattered 64 KiB blocks", "GB/s", rates[ours]),
        Figure("bare loop, the same blocks", "GB/s", rates[theirs]),
        percent("kvrelay's share of the bare loop", rates[ours], rates[theirs], at_least=90),
    ]
    for mib in (256, 1024):
        before = on_both_sides(reset_peak_memory)
        ours(mib)
        growth = on_both_sides(peak_memory) - before
        figures.append(Figure(f"peak memory added by {mib} MiB", "MiB", [growth], at_most=4))
    reader.close()
    return figures


def run(logs):
    cores = sorted(os.sched_getaffinity(0))
    context = multiprocessing.get_context("spawn")
    pipe, their_pipe = context.Pipe()
    near, far = connected_pair()
    with near, far, socket.create_server(("127.0.0.1", 0)) as listener:
        process = context.Process(target=source, args=(their_pipe, listener, far, cores[-1]))
        process.start()
        os.sched_setaffinity(0, cores[:1])
        try:
            return measure(pipe, f"127.0.0.1:{listener.getsockname()[1]}", near)
        finally:
            os.sched_setaffinity(0, cores)
            process.kill()
