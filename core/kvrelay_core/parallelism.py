"""How many workers a `vllm serve` command asks for, and where, found out before anything loads."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from kvrelay_core.address import Address
from kvrelay_core.engine_arguments import EngineArguments
from kvrelay_core.errors import SetupError


@dataclass(frozen=True, slots=True)
class NodeSpan:
    """How an engine's tensor- or pipeline-parallel ranks are spread over hosts: vLLM's nodes."""

    nodes: int
    node_rank: int
    """This host's number. Node 0 is the head."""
    master: Address
    """The ranks' rendezvous address, which is on the head."""
    nodes_per_engine: int
    """Fewer than `nodes` if each of several data-parallel ranks spans hosts."""

    @property
    def is_headless(self) -> bool:
        """Whether this host has only workers, and neither a scheduler nor an API server."""
        return self.node_rank % self.nodes_per_engine > 0


@dataclass(frozen=True, slots=True)
class Parallelism:
    """The parallel sizes in a `vllm serve` command. `of` refuses those that cannot be served."""

    dp: int = 1
    """The data-parallel ranks behind this one server."""
    tp: int = 1
    pp: int = 1
    span: NodeSpan | None = None
    on_ray: bool = False
    """Whether Ray places the workers, on whichever hosts it likes."""

    @classmethod
    def of(cls, arguments: Sequence[str]) -> Self:
        found = _options().read(arguments)
        _check_nodes(found)
        span = _span(found)
        if found.headless and not (span and span.is_headless):
            raise _remote_ranks() if found.data_parallel_size > 1 else _needless_headless()
        return cls(
            _ranks_behind_server(found, span),
            found.tensor_parallel_size,
            found.pipeline_parallel_size,
            span,
            found.distributed_executor_backend == "ray",
        )

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.pp

    def check(self, declared: int | None, role: str) -> None:
        """Refuse a --ranks that differs from the product of the sizes."""
        if declared is not None and declared != self.ranks:
            raise SetupError(
                f"the {role} role has {self.ranks} ranks "
                f"(DP {self.dp} x TP {self.tp} x PP {self.pp}), and --ranks says {declared}: "
                f"pass --ranks {self.ranks}, or change --data-parallel-size, "
                "--tensor-parallel-size or --pipeline-parallel-size"
            )


def _options() -> EngineArguments:
    options = EngineArguments()
    options.add_argument("--tensor-parallel-size", "-tp", type=_size, default=1)
    options.add_argument("--pipeline-parallel-size", "-pp", type=_size, default=1)
    options.add_argument("--data-parallel-size", "-dp", type=_size, default=1)
    options.add_argument("--data-parallel-size-local", "-dpl", type=int)
    options.add_argument("--data-parallel-rank", "-dpn", type=int)
    options.add_argument("--data-parallel-start-rank", "-dpr", type=int)
    options.add_argument("--data-parallel-backend", "-dpb")
    switch = argparse.BooleanOptionalAction
    options.add_argument("--data-parallel-hybrid-lb", "-dph", action=switch)
    options.add_argument("--data-parallel-external-lb", "-dpe", action=switch)
    options.add_argument("--distributed-executor-backend")
    options.add_argument("--nnodes", "-n", type=_size, default=1)
    options.add_argument("--node-rank", "-r", type=int, default=0)
    options.add_argument("--master-addr", default="127.0.0.1")
    options.add_argument("--master-port", type=int, default=29501)
    options.add_argument("--headless", action="store_true")
    return options


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _check_nodes(found: argparse.Namespace) -> None:
    nodes = found.nnodes
    world = found.data_parallel_size * found.tensor_parallel_size * found.pipeline_parallel_size
    if world % nodes:
        raise SetupError(f"the engine's {world} ranks do not divide among --nnodes {nodes}")
    if not 0 <= found.node_rank < nodes:
        raise SetupError(
            f"the engine's --node-rank {found.node_rank} must be from 0 to {nodes - 1}, "
            f"since --nnodes is {nodes}"
        )


def _span(found: argparse.Namespace) -> NodeSpan | None:
    """None if each data-parallel rank has all of its workers on one host."""
    nodes_per_engine = found.nnodes // found.data_parallel_size
    if nodes_per_engine < 2:
        return None
    if found.distributed_executor_backend == "ray":
        raise SetupError("the engine's --nnodes is not for Ray, which places the workers itself")
    master = Address(found.master_addr.strip("[]"), found.master_port)
    if not 0 < master.port <= 65535:
        raise SetupError(f"the engine's --master-port must be from 1 to 65535, not {master.port}")
    if not master.host or "/" in master.host or master.host.count(":") == 1:
        raise SetupError(f"the engine's --master-addr takes only a host, not {master.host!r}")
    return NodeSpan(found.nnodes, found.node_rank, master, nodes_per_engine)


def _ranks_behind_server(found: argparse.Namespace, span: NodeSpan | None) -> int:
    """Count the data-parallel ranks behind this server.

    They must all be local, because a scheduler can reach its sidecar only on its own host.
    """
    total: int = found.data_parallel_size
    if found.data_parallel_backend == "ray" and total > 1:
        raise SetupError(
            "--data-parallel-backend ray starts schedulers that cannot reach this sidecar: "
            "remove it, and give each host its own sidecar with --data-parallel-hybrid-lb"
        )
    if found.data_parallel_external_lb or found.data_parallel_rank is not None:
        return 1
    if span and total > 1:
        raise SetupError(
            "data-parallel ranks that each span hosts need --data-parallel-external-lb"
        )
    local: int | None = found.data_parallel_size_local
    if local is None:
        local = max(total // found.nnodes, 1)
    hybrid = found.data_parallel_hybrid_lb or found.data_parallel_start_rank is not None
    if local != total and not hybrid:
        raise _remote_ranks()
    return local


def _remote_ranks() -> SetupError:
    return SetupError(
        "data-parallel ranks on other hosts cannot reach a sidecar: give each host its own "
        "sidecar and server, with --data-parallel-hybrid-lb and without --headless"
    )


def _needless_headless() -> SetupError:
    return SetupError(
        "--headless is for the other hosts of an engine that spans several: "
        "give it --nnodes and a --node-rank above 0, or remove it"
    )
