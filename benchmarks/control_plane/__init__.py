"""The real control plane on one core, with 1,000 instances and with 100, over real gRPC."""

import asyncio
import contextlib
import gc
import os
import re
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import grpc
import psutil
import uvloop

from benchmarks.control_plane.traffic import Traffic
from benchmarks.figures import Figure
from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1.admin_pb2_grpc import AdminServiceStub
from kvrelay_core.address import Address
from kvrelay_core.process import allow_many_sockets, let_threads_finish
from kvrelay_core.rpc import CHANNEL_OPTIONS
from tests.engines.processes import Process, cpu_seconds, free_port

ROUNDS, SECONDS = 3, 4
TARGET_RATE = 2000
LIVE_TRANSFERS = 800
"""Kept running at full speed. With fewer, the control plane and the generator idle in turn."""
SCRAPE_SECONDS = 5


@dataclass
class Results:
    join_seconds: float = 0.0
    peak_mib: float = 0.0
    rates: list = field(default_factory=list)
    busy: list = field(default_factory=list)
    """The percentage of its core that the control plane used at each of `rates`. Below 100, the
    generator was the limit."""
    p99_ms: list = field(default_factory=list)
    own_p99_ms: list = field(default_factory=list)
    """The p99 at half of the rate reached. On a machine that misses the target rate, `p99_ms` only
    shows a backlog."""
    cpu_us: list = field(default_factory=list)


def run(logs):
    few, many = (uvloop.run(measure(logs, instances)) for instances in (100, 1000))
    growth = statistics.median(many.cpu_us) / statistics.median(few.cpu_us)
    half = f"at {TARGET_RATE // 2:,}/s"
    return [
        Figure("whole transfers, 1,000 instances", "/s", many.rates),
        Figure("whole transfers, 100 instances", "/s", few.rates),
        Figure("the control plane's core in use then, 1,000 instances", "%", many.busy),
        Figure(f"p99 pairing {half}, 1,000 instances", "ms", many.p99_ms),
        Figure(f"p99 pairing {half}, 100 instances", "ms", few.p99_ms),
        Figure("p99 pairing at half the rate reached, 1,000 instances", "ms", many.own_p99_ms),
        Figure(f"CPU per pairing and its transfer {half}, 1,000 instances", "µs", many.cpu_us),
        Figure(f"CPU per pairing and its transfer {half}, 100 instances", "µs", few.cpu_us),
        Figure("that cost at 1,000 instances, beside 100", "times", [growth], at_most=2),
        Figure("peak memory, 1,000 instances", "MiB", [many.peak_mib], at_most=500),
        Figure("peak memory, 100 instances", "MiB", [few.peak_mib]),
        Figure("1,000 instances join at once in", "s", [many.join_seconds]),
    ]


async def measure(logs, instances, rounds=ROUNDS, seconds=SECONDS, rate=TARGET_RATE // 2):
    results = Results()
    async with control_plane(logs / f"control-{instances}.log") as (address, stub, process):
        traffic, start = Traffic(address, instances), time.monotonic()
        async with traffic.joined():
            results.join_seconds = time.monotonic() - start
            await traffic.at_random(rate, seconds / 2)
            await traffic.finish()
            for _ in range(rounds):
                await _at_half_load(traffic, process, rate, seconds, results)
                await _at_full_speed(traffic, process, seconds * 0.75, results)
                latencies = await traffic.at_random(results.rates[-1] / 2, seconds * 0.75)
                await traffic.finish()
                results.own_p99_ms.append(_p99_ms(latencies))
            await _verify(stub, traffic)
        status = Path(f"/proc/{process.pid}/status").read_text()
        results.peak_mib = int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) / 1024
    return results


async def _at_half_load(traffic, process, rate, seconds, results):
    before = cpu_seconds([process])
    latencies = await traffic.at_random(rate, seconds)
    await traffic.finish()
    results.p99_ms.append(_p99_ms(latencies))
    results.cpu_us.append(1e6 * (cpu_seconds([process]) - before) / len(latencies))


async def _at_full_speed(traffic, process, seconds, results):
    process.cpu_percent()
    results.rates.append(await traffic.flat_out(LIVE_TRANSFERS, seconds))
    results.busy.append(process.cpu_percent())
    await traffic.finish()


def _p99_ms(latencies):
    return 1000 * statistics.quantiles(latencies, n=100)[-1]


async def _verify(stub, traffic):
    """The control plane's own account must agree with the generator's."""
    status = await stub.GetStatus(admin.GetStatusRequest())
    assert dict(status.finished_transfers) == {"completed": traffic.counts["asked"]}, status
    assert status.ready_instances == len(traffic.sidecars), status
    assert not (status.live_transfers or status.queued_requests or status.local_requests), status
    (last,) = (await stub.ListTransfers(admin.ListTransfersRequest(page_size=1))).transfers
    record = (await stub.GetTransfer(admin.GetTransferRequest(id=last.id))).transfer
    assert record.tokens_pulled == record.prompt_tokens and record.attempts[0].chunks, record


@contextlib.asynccontextmanager
async def control_plane(log):
    """`kvrelay control` on the first core, with this process on the last."""
    address, page = (Address("127.0.0.1", free_port()) for _ in range(2))
    command = ["kvrelay_cli", "control", "--listen", address, "--http", page]
    cores = sorted(os.sched_getaffinity(0))
    allow_many_sockets()
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(_pin, cores)
        _pin(cores[:1])
        control = Process(
            [*command, "--min-remote-tokens", 0], log, {"XDG_STATE_HOME": str(log.parent)}
        )
        stack.callback(control.close)
        _pin(cores[-1:])
        let_threads_finish()
        stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        # The generator's pauses would count against the control plane.
        gc.disable()
        stack.callback(gc.enable)
        channel = grpc.aio.insecure_channel(str(address), CHANNEL_OPTIONS)
        stub = AdminServiceStub(await stack.enter_async_context(channel))
        await stub.GetStatus(admin.GetStatusRequest(), wait_for_ready=True, timeout=60)
        scraper = asyncio.create_task(_scrape(f"http://{page}/metrics"))
        stack.callback(scraper.cancel)
        yield address, stub, psutil.Process(control.popen.pid)
        assert not scraper.done(), scraper.exception()


def _pin(cores):
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


async def _scrape(url):
    """Scrape as often as the Prometheus configuration in deploy/ does."""
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        while True:
            await asyncio.sleep(SCRAPE_SECONDS)
            async with session.get(url) as response:
                await response.read()
