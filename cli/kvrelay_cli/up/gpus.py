"""Shares this host's GPUs, and where they are too few their memory, among a cluster's parts."""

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
"""The part of a shared GPU that is divided. The rest is for what vLLM leaves out of its budget:
each process's CUDA context, and our staging buffers."""


@dataclass(frozen=True, slots=True)
class Tenant:
    """An engine or an FFN worker, and what its arguments ask of the GPUs."""

    name: str
    role: str
    ranks: int = 1
    memory: float | None = None
    """The fraction of each of its GPUs that the user gave it."""
    picks_devices: bool = False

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
class Allotment:
    """The default leaves a part to use whatever it finds."""

    gpus: tuple[str, ...] = ()
    shared: tuple[int, ...] = ()
    """The positions, among all GPUs, of those that it shares with another part."""
    memory: float | None = None
    """The fraction of each that it may use, if it shares one and the user has not said."""

    @property
    def env(self) -> dict[str, str]:
        if not self.gpus:
            return {}
        if VISIBLE in os.environ:
            return {VISIBLE: ",".join(self.gpus)}
        # The numbers are nvidia-smi's, and CUDA would otherwise count from the fastest GPU.
        return {VISIBLE: ",".join(self.gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def allot(gpus: Sequence[str], tenants: Sequence[Tenant]) -> dict[str, Allotment]:
    """By name. Empty if there are no GPUs, or if the user has placed an engine by --device-ids."""
    if not gpus or any(tenant.picks_devices for tenant in tenants):
        return {}
    residents: list[list[Tenant]] = [[] for _ in gpus]
    places: dict[Tenant, list[int]] = {}
    for tenant in _in_order_of_choice(tenants, len(gpus)):
        if tenant.ranks > len(gpus):
            source = f"{VISIBLE} has" if VISIBLE in os.environ else "this host has"
            raise SetupError(
                f"{tenant.name} needs {tenant.ranks} GPUs, one for each rank, and {source} "
                f"{len(gpus)}: lower its tensor-, pipeline- or data-parallel size"
            )
        places[tenant] = _choose(tenant, residents)
        for place in places[tenant]:
            residents[place].append(tenant)

    def allotment(tenant: Tenant) -> Allotment:
        shared = tuple(place for place in places[tenant] if len(residents[place]) > 1)
        divides = shared and tenant.memory is None
        memory = min(_portion(gpus[p], residents[p]) for p in shared) if divides else None
        return Allotment(tuple(gpus[place] for place in places[tenant]), shared, memory)

    return {tenant.name: allotment(tenant) for tenant in tenants}


def describe(allotments: Mapping[str, Allotment], tenants: Sequence[Tenant]) -> Iterator[str]:
    """A line for each part, and a warning if the user's own fractions overfill a GPU."""
    claimed: dict[str, float] = {}
    for tenant in tenants:
        own = allotments[tenant.name]
        line = f"  {tenant.name}: GPU {','.join(own.gpus)}"
        if own.shared:
            fraction = (
                "" if tenant.role == "ffn" else f", {MEMORY_OPTION} {tenant.memory or own.memory}"
            )
            line += f" (shared{fraction})"
        for gpu in own.gpus:
            claimed[gpu] = claimed.get(gpu, 0) + (tenant.memory or 0)
        yield line
    if any(own.shared for own in allotments.values()):
        yield "There are too few GPUs for one each, so engines that share one load in turn."
    for gpu, total in claimed.items():
        if round(total, 6) > 1:
            yield f"Warning: on GPU {gpu}, {MEMORY_OPTION} adds up to {total:g}, which is over 1."


def _in_order_of_choice(tenants: Sequence[Tenant], gpus: int) -> list[Tenant]:
    """The widest choose first, and so get neighbouring GPUs, which are the best linked.

    If some must share, the roles alternate, so that each starts on GPUs of its own.
    """
    if sum(tenant.ranks for tenant in tenants) > gpus:
        tenants = sorted(tenants, key=lambda t: [o for o in tenants if o.role == t.role].index(t))
    return sorted(tenants, key=lambda tenant: -tenant.ranks)


def _choose(tenant: Tenant, residents: Sequence[Sequence[Tenant]]) -> list[int]:
    """The emptiest GPUs. Among equals, those of its own role: a prefill would stall a decode."""

    def crowding(place: int) -> tuple[int, bool]:
        return len(residents[place]), any(other.role != tenant.role for other in residents[place])

    return sorted(sorted(range(len(residents)), key=crowding)[: tenant.ranks])


def _portion(gpu: str, residents: Sequence[Tenant]) -> float:
    """An equal part of what the user's own fractions leave of a GPU."""
    taken = sum(tenant.memory or 0 for tenant in residents)
    others = [tenant.name for tenant in residents if tenant.memory is None]
    percent = math.floor(round(100 * (_USABLE - taken) / len(others), 6))
    if percent < 1:
        raise SetupError(
            f"GPU {gpu} has no memory left for {', '.join(others)}: "
            f"lower the other engines' {MEMORY_OPTION}, or start fewer"
        )
    return percent / 100
