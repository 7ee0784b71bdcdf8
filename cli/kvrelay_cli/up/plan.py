"""The processes that make up a local cluster: their addresses, arguments and environment."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from kvrelay_cli.up.gpus import MEMORY_OPTION, GpuAssignment, GpuDemand
from kvrelay_cli.up.pool import PoolOptions
from kvrelay_cli.up.vllm_build import EngineDefaults
from kvrelay_core.address import Address, listen
from kvrelay_core.engine_config import Transport
from kvrelay_core.errors import SetupError

_HOST = "127.0.0.1"
_NO_GPUS: Mapping[str, GpuAssignment] = {}

_PER_PROCESS_VARIABLES = frozenset(
    f"KVRELAY_{option}"
    for option in (
        *("CONTROL", "PORT", "LISTEN", "HTTP", "STORE", "ID", "ROLE", "RANKS"),
        *("PEER_LISTEN", "KV_LISTEN", "CONNECTOR_LISTEN", "ADVERTISE", "KV_ADVERTISE"),
        *("ENGINE_URL", "ENGINE_LOG", "REMOTE_EXPERTS", "START_LOCK"),
    )
)
"""The variables that children do not inherit, because they would give every child the same port or
name. Credentials, policy and all other variables are inherited."""


@dataclass(frozen=True, slots=True)
class Options:
    """The command line of `kvrelay up`. A policy option that was not given is None."""

    model: str
    prefill: int
    decode: int
    port: int
    control_port: int
    overlap: str | None
    min_remote_tokens: int | None
    prefill_args: tuple[str, ...]
    decode_args: tuple[str, ...]
    transport: Transport = "tcp"
    pool: PoolOptions = field(default_factory=PoolOptions)


@dataclass(frozen=True, slots=True)
class Addresses:
    """Where the gateway, the control plane and the status page will listen."""

    clients: Address
    control: Address
    page: Address

    @classmethod
    def claim(cls, port: int, control_port: int) -> Self:
        """Check that the ports are free, and choose a free one for each that is 0."""
        if port and port == control_port:
            raise SetupError(f"--port and --control-port are both {port}")
        with ExitStack() as held:

            def hold(what: str, port: int) -> Address:
                sock = held.enter_context(listen(what, Address(_HOST, port)))
                return Address(_HOST, sock.getsockname()[1])

            clients = hold("the gateway (--port)", port)
            control = hold("the control plane (--control-port)", control_port)
            try:
                page = hold("the status page", (control.port + 1) % 65536)
            except SetupError:
                page = hold("the status page", 0)
            return cls(clients, control, page)


@dataclass(frozen=True, slots=True)
class Part:
    """How to start one `kvrelay` process of the cluster."""

    name: str
    arguments: tuple[str, ...]
    log: Path
    engine_log: Path | None = None
    assignment: GpuAssignment = field(default_factory=GpuAssignment)


def gpu_demands(options: Options) -> list[GpuDemand]:
    """One for each engine and each FFN worker."""
    roles = (
        ("prefill", options.prefill, options.prefill_args),
        ("decode", options.decode, options.decode_args),
    )
    return [
        *(
            GpuDemand.engine(f"{role}-{n}", role, args)
            for role, count, args in roles
            for n in range(count)
        ),
        *(GpuDemand(f"ffn-{n}", "ffn") for n in range(options.pool.workers)),
    ]


def control_part(options: Options, addresses: Addresses, state_dir: Path) -> Part:
    arguments = ["control", f"--listen={addresses.control}", f"--http={addresses.page}"]
    arguments.append(f"--store=sqlite:///{state_dir / 'control.db'}")
    if options.overlap is not None:
        arguments.append(f"--overlap={options.overlap}")
    if options.min_remote_tokens is not None:
        arguments.append(f"--min-remote-tokens={options.min_remote_tokens}")
    return Part("control", tuple(arguments), state_dir / "control.log")


def sidecar_parts(
    options: Options,
    addresses: Addresses,
    state_dir: Path,
    defaults: EngineDefaults,
    assignments: Mapping[str, GpuAssignment] = _NO_GPUS,
) -> list[Part]:
    """Every sidecar. The last is the one on `--port`."""

    def part(role: str, index: int, given: tuple[str, ...], port: int = 0) -> Part:
        name = f"{role}-{index}"
        engine_log = state_dir / f"{name}.engine.log"
        if options.pool.workers:
            given = ("--enforce-eager", *given)  # A CUDA graph cannot call an FFN worker.
        assignment = assignments.get(name, GpuAssignment())
        if assignment.memory:
            given = (f"{MEMORY_OPTION}={assignment.memory}", *given)
        arguments = (
            *("sidecar", f"--role={role}", f"--id={name}", f"--control={addresses.control}"),
            *(f"--listen={_HOST}:{port}", f"--engine-log={engine_log}"),
            *(f"--transport={options.transport}", *options.pool.sidecar_flags),
            *(f"--start-lock={state_dir / f'gpu-{place}.lock'}" for place in assignment.shared),
            *("--", "vllm", "serve", options.model, *defaults.arguments(given)),
        )
        return Part(name, arguments, state_dir / f"{name}.log", engine_log, assignment)

    return [
        *(part("prefill", index, options.prefill_args) for index in range(options.prefill)),
        *(part("decode", index, options.decode_args) for index in range(1, options.decode)),
        part("decode", 0, options.decode_args, addresses.clients.port),
    ]


def ffn_parts(
    options: Options,
    addresses: Addresses,
    state_dir: Path,
    defaults: EngineDefaults,
    assignments: Mapping[str, GpuAssignment] = _NO_GPUS,
) -> list[Part]:
    pool = options.pool

    def part(name: str) -> Part:
        arguments = (
            *("ffn", f"--id={name}", f"--control={addresses.control}", f"--ranks={pool.workers}"),
            *(options.model, "--", *defaults.arguments(pool.vllm_args)),
        )
        return Part(
            name, arguments, state_dir / f"{name}.log", None, assignments.get(name, GpuAssignment())
        )

    return [part(f"ffn-{index}") for index in range(pool.workers)]


def environment(defaults: EngineDefaults) -> Mapping[str, str]:
    return {
        **defaults.env,
        **{k: v for k, v in os.environ.items() if k not in _PER_PROCESS_VARIABLES},
    }
