"""Assigns this host's GPUs to a cluster's parts, and divides the memory of any that is shared."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from kvrelay_cli.up.inventory import VISIBLE
from kvrelay_core.engine_arguments import EngineArguments
from kvrelay_core.errors import SetupError
from kvrelay_core.parallelism import Parallelism

MEMORY_OPTION = "--gpu-memory-utilization"

_USABLE = 0.9
"""The fraction of a shared GPU that is divided. The rest is for what vLLM leaves out of its budget:
each process's CUDA context, and our staging buffers."""


@dataclass(frozen=True, slots=True)
class GpuDemand:
    """What the arguments of one engine or FFN worker ask of the GPUs."""

    name: str
    role: str
    ranks: int = 1
    memory: float | None = None
    """The fraction of each of its GPUs that the user gave it."""
    picks_devices: bool = False
    """Whether the user has placed it with --device-ids."""

    @classmethod
    def engine(cls, name: str, role: str, arguments: Sequence[str]) -> Self:
        sizes = Parallelism.of(arguments)
        if sizes.span:
            raise SetupError(
                "`kvrelay up` runs on one host: for --nnodes, start `kvrelay sidecar` on each"
            )
        options = EngineArguments()
        options.add_argument(MEMORY_OPTION, "--device-memory-utilization", type=float)
        options.add_argument("--device-ids")
        found = options.read(arguments)
        return cls(name, role, sizes.ranks, found.gpu_memory_utilization, bool(found.device_ids))


@dataclass(frozen=True, slots=True)
class GpuAssignment:
    """The GPUs of one part. The empty default lets the part use whatever it finds."""

    gpus: tuple[str, ...] = ()
    shared: tuple[int, ...] = ()
    """The positions, among all GPUs, of those that it shares with another part."""
    memory: float | None = None
    """The fraction of each GPU that it may use, if it shares one and the user gave no fraction."""

    @property
    def env(self) -> dict[str, str]:
        if not self.gpus:
            return {}
        if VISIBLE in os.environ:
            return {VISIBLE: ",".join(self.gpus)}
        # The numbers are nvidia-smi's, and CUDA would otherwise count from the fastest GPU.
        return {VISIBLE: ",".join(self.gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def assign(gpus: Sequence[str], demands: Sequence[GpuDemand]) -> dict[str, GpuAssignment]:
    """Each part's GPUs, by name. Empty if there are no GPUs, or an engine has --device-ids."""
    if not gpus or any(demand.picks_devices for demand in demands):
        return {}
    sharers: list[list[GpuDemand]] = [[] for _ in gpus]
    places: dict[GpuDemand, list[int]] = {}
    for demand in _in_order_of_choice(demands, len(gpus)):
        if demand.ranks > len(gpus):
            source = f"{VISIBLE} has" if VISIBLE in os.environ else "this host has"
            raise SetupError(
                f"{demand.name} needs {demand.ranks} GPUs, one for each rank, and {source} "
                f"{len(gpus)}: lower its tensor-, pipeline- or data-parallel size"
            )
        places[demand] = _choose(demand, sharers)
        for place in places[demand]:
            sharers[place].append(demand)

    def assignment(demand: GpuDemand) -> GpuAssignment:
        shared = tuple(place for place in places[demand] if len(sharers[place]) > 1)
        divides = shared and demand.memory is None
        memory = min(_equal_share(gpus[p], sharers[p]) for p in shared) if divides else None
        return GpuAssignment(tuple(gpus[place] for place in places[demand]), shared, memory)

    return {demand.name: assignment(demand) for demand in demands}


def describe(
    assignments: Mapping[str, GpuAssignment], demands: Sequence[GpuDemand]
) -> Iterator[str]:
    """A line for each part, and a warning if the user's own fractions overfill a GPU."""
    claimed: dict[str, float] = {}
    for demand in demands:
        own = assignments[demand.name]
        line = f"  {demand.name}: GPU {','.join(own.gpus)}"
        if own.shared:
            fraction = f", {MEMORY_OPTION} {demand.memory or own.memory}"
            line += " (shared)" if demand.role == "ffn" else f" (shared{fraction})"
        for gpu in own.gpus:
            claimed[gpu] = claimed.get(gpu, 0) + (demand.memory or 0)
        yield line
    if any(own.shared for own in assignments.values()):
        yield "There are too few GPUs for one each, so engines that share one load in turn."
    for gpu, total in claimed.items():
        if round(total, 6) > 1:
            yield f"Warning: on GPU {gpu}, {MEMORY_OPTION} adds up to {total:g}, which is over 1."


def _in_order_of_choice(demands: Sequence[GpuDemand], gpus: int) -> list[GpuDemand]:
    """Parts with more ranks choose first, to get neighbouring GPUs, which are the best linked.

    If some must share, the roles alternate, so that each starts on GPUs of its own.
    """
    if sum(demand.ranks for demand in demands) > gpus:
        demands = sorted(demands, key=lambda t: [o for o in demands if o.role == t.role].index(t))
    return sorted(demands, key=lambda demand: -demand.ranks)


def _choose(demand: GpuDemand, sharers: Sequence[Sequence[GpuDemand]]) -> list[int]:
    """Choose the emptiest GPUs. Ties go to its own role's, since a prefill would stall a decode."""

    def crowding(place: int) -> tuple[int, bool]:
        return len(sharers[place]), any(other.role != demand.role for other in sharers[place])

    return sorted(sorted(range(len(sharers)), key=crowding)[: demand.ranks])


def _equal_share(gpu: str, sharers: Sequence[GpuDemand]) -> float:
    """Divide what the user's own fractions leave of a GPU equally among the other parts on it."""
    taken = sum(demand.memory or 0 for demand in sharers)
    others = [demand.name for demand in sharers if demand.memory is None]
    percent = math.floor(round(100 * (_USABLE - taken) / len(others), 6))
    if percent < 1:
        raise SetupError(
            f"GPU {gpu} has no memory left for {', '.join(others)}: "
            f"lower the other engines' {MEMORY_OPTION}, or start fewer"
        )
    return percent / 100
