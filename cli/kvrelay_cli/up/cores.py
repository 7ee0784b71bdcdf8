"""Gives each engine of a cluster that runs on CPUs some cores of its own."""

import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from kvrelay_cli.up.gpus import GpuDemand

BINDING, THREADS = "VLLM_CPU_OMP_THREADS_BIND", "OMP_NUM_THREADS"


@dataclass(frozen=True, slots=True)
class CoreAssignment:
    """The cores of one part and all that it starts. The empty default lets it use any."""

    cores: tuple[int, ...] = ()
    threads: int = 1
    """How many threads each of its ranks computes with."""

    @property
    def env(self) -> dict[str, str]:
        return {THREADS: str(self.threads)} if self.cores and THREADS not in os.environ else {}


def find_cores() -> list[tuple[int, ...]]:
    """The cores that this process may use, each as its hardware threads.

    There are none if the user binds vLLM's threads, or the system cannot bind a process.
    """
    if sys.platform != "linux" or os.environ.get(BINDING, "nobind") != "nobind":
        return []
    cores: dict[str, tuple[int, ...]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        siblings = path.read_text() if path.exists() else str(cpu)
        cores[siblings] = (*cores.get(siblings, ()), cpu)
    return list(cores.values())


def find_quota() -> float:
    """How many cores' time a container may use, which can be far fewer than it sees."""
    path = Path("/sys/fs/cgroup/cpu.max")
    most, period = path.read_text().split() if path.exists() else ("max", "")
    return math.inf if most == "max" else int(most) / int(period)


def assign(
    cores: Sequence[tuple[int, ...]], demands: Sequence[GpuDemand], quota: float = math.inf
) -> dict[str, CoreAssignment]:
    """An equal share for every rank, by part. Empty if there are too few to go round."""
    ranks = sum(demand.ranks for demand in demands)
    if len(cores) < ranks:  # Share out the hardware threads instead.
        cores = [(cpu,) for core in cores for cpu in core]
    if not (each := len(cores) // ranks):
        return {}
    # With cores to spare, one is left to the sidecar, the API server and the transfers.
    computing = each - 1 if each > 2 else each
    threads = max(1, int(min(computing, quota / ranks)))
    assignments, unassigned = {}, iter(cores)
    for demand in demands:
        cpus = chain.from_iterable(islice(unassigned, each * demand.ranks))
        assignments[demand.name] = CoreAssignment(tuple(sorted(cpus)), threads)
    return assignments


def describe(assignments: Mapping[str, CoreAssignment]) -> Iterator[str]:
    for name, own in assignments.items():
        yield f"  {name}: CPU {','.join(map(str, own.cores))}"
