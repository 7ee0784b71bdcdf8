"""Each transport beside a bare loop of its own kind, and TCP beside NIXL, between two processes."""

import fcntl
import multiprocessing
import os
import socket
import struct
import time
from pathlib import Path

from benchmarks.figures import Figure, percent
from benchmarks.network import in_private_network
from benchmarks.transport import blocks
from benchmarks.transport.blocks import LAYERS, MIB, SIZE_MIB
from benchmarks.transport.ends import SIZES_MIB, Reader, serve

SIOCSIFMTU = 0x8922
ROUNDS = 51
WINDOWS = (1, 2, LAYERS)
ONE_HOST = [{"TLS": "sm,tcp"}]
OVER_TCP = [
    {"TLS": "tcp"},
    *(
        {"TLS": "tcp", "TCP_TX_SEG_SIZE": size, "TCP_RX_SEG_SIZE": size}
        for size in ("128k", "512k")
    ),
]


def rate(move):
    start = time.perf_counter()
    move()
    return SIZE_MIB * MIB / 1e9 / (time.perf_counter() - start)


def fastest(make, candidates, log):
    """NIXL's best settings on this machine, by trial."""
    best = []
    for settings in candidates:
        for window, move in make(settings, WINDOWS).items():
            best.append((max(rate(move) for _ in range(3)), move))
            print(f"{make.__name__} {settings} {window} layers: {best[-1][0]:.2f} GB/s", file=log)
    return max(best, key=lambda trial: trial[0])[1]


def measure(reader, log):
    moves = {
        "tcp": reader.kvrelay("tcp"),
        "sockets": reader.sockets(),
        "nixl over tcp": reader.kvrelay("nixl", TLS="tcp"),
        "reads over tcp": fastest(reader.nixl_reads, OVER_TCP, log),
        "default reads over tcp": fastest(reader.nixl_reads, OVER_TCP[:1], log),
        "writes over tcp": fastest(reader.nixl_writes, OVER_TCP, log),
        "nixl on one host": reader.kvrelay("nixl", TLS="sm,tcp"),
        "reads on one host": fastest(reader.nixl_reads, ONE_HOST, log),
    }
    sent = reader.call("crc")
    for name, move in moves.items():
        reader.blocks.clear()
        move()
        assert reader.blocks.crc() == sent, f"{name}: the wrong bytes arrived"

    rates = {name: [] for name in moves}
    for _ in range(ROUNDS):
        for name, move in moves.items():
            rates[name].append(rate(move))

    figures = []
    for title, ours, bare in [
        ("TCP transport", "tcp", "sockets"),
        ("NIXL transport over TCP", "nixl over tcp", "reads over tcp"),
        ("NIXL transport on one host", "nixl on one host", "reads on one host"),
    ]:
        table = {"table": "256 MiB in scattered 64 KiB blocks"}
        figures += [
            Figure(f"{title}: kvrelay", "GB/s", rates[ours], **table),
            Figure(f"{title}: bare loop", "GB/s", rates[bare], **table),
            percent(f"{title}: kvrelay's share", rates[ours], rates[bare], at_least=90, **table),
        ]
    for title, peer, target in [
        ("reads over TCP, with its best settings", "reads over tcp", 1.8),
        ("reads over TCP, with UCX's defaults", "default reads over tcp", None),
        ("writes over TCP, with its best settings", "writes over tcp", None),
    ]:
        ratios = [ours / theirs for ours, theirs in zip(rates["tcp"], rates[peer], strict=True)]
        name = f"TCP transport beside bare NIXL's {title}"
        figures.append(Figure(name, "times", ratios, at_least=target))
    for mib in SIZES_MIB:
        before = blocks.reset_peak_memory() + reader.call("reset_peak_memory")
        moves["tcp"](mib)
        growth = blocks.peak_memory() + reader.call("peak_memory") - before
        figures.append(Figure(f"peak memory added by {mib} MiB", "MiB", [growth], at_most=4))
    idle = [reader.call("idle_share")]
    return [*figures, Figure("two idle NIXL sources' use of a core", "%", idle, at_most=1)]


def connected_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        far, _ = listener.accept()
    far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return near, far


def run(logs):
    return in_private_network(run_unpaced, logs)


def clear_the_way():
    """For every contender alike: loopback's usual MTU, and no BBR, whose pacing would be all
    that gets measured. Only ever called inside `in_private_network`."""
    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")
    with socket.socket() as sock:
        fcntl.ioctl(sock, SIOCSIFMTU, struct.pack("16si20x", b"lo", 65536))


def run_unpaced(logs):
    clear_the_way()
    cores = sorted(os.sched_getaffinity(0))
    context = multiprocessing.get_context("spawn")
    pipe, their_pipe = context.Pipe()
    near, far = connected_pair()
    with near, far, (logs / "nixl-settings.log").open("w", 1) as log:
        process = context.Process(target=serve, args=(their_pipe, far, cores[-1]))
        process.start()
        their_pipe.close()
        os.sched_setaffinity(0, cores[:1])
        try:
            return measure(Reader(pipe, near), log)
        finally:
            os.sched_setaffinity(0, cores)
            process.kill()
