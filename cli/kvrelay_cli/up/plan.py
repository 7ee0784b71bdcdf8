"""The processes that make up a local cluster: their addresses, arguments and environment."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from kvrelay_cli.up.cores import CoreAssignment
from kvrelay_cli.up.gpus import MEMORY_OPTION, GpuAssignment, GpuDemand
from kvrelay_cli.up.pool import PoolOptions
from kvrelay_cli.up.vllm_build import EngineDefaults
from kvrelay_core.address import Address, listen
from kvrelay_core.engine_config import Transport
from kvrelay_core.errors import SetupError

_HOST = "127.0.0.1"
_FRONT = "decode-0"
"""The sidecar that listens on `--port`."""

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

    @property
    def engines(self) -> list[tuple[str, str, tuple[str, ...]]]:
        """Each engine's name, role and arguments."""
        prefill = [(f"prefill-{n}", "prefill", self.prefill_args) for n in range(self.prefill)]
        return prefill + [(f"decode-{n}", "decode", self.decode_args) for n in range(self.decode)]

    @property
    def workers(self) -> list[str]:
        return [f"ffn-{n}" for n in range(self.pool.workers)]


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
    cores: CoreAssignment = field(default_factory=CoreAssignment)


def gpu_demands(options: Options) -> list[GpuDemand]:
    """One for each engine and each FFN worker."""
    engines = [GpuDemand.engine(*engine) for engine in options.engines]
    return [*engines, *(GpuDemand(name, "ffn") for name in options.workers)]


@dataclass(frozen=True, slots=True)
class ClusterPlan:
    """Makes the command line of each part."""

    options: Options
    addresses: Addresses
    state_dir: Path
    defaults: EngineDefaults = field(default_factory=EngineDefaults)
    assignments: Mapping[str, GpuAssignment] = field(default_factory=dict)
    cores: Mapping[str, CoreAssignment] = field(default_factory=dict)

    def control(self) -> Part:
        options, addresses = self.options, self.addresses
        arguments = ["control", f"--listen={addresses.control}", f"--http={addresses.page}"]
        arguments.append(f"--store=sqlite:///{self.state_dir / 'control.db'}")
        if options.overlap is not None:
            arguments.append(f"--overlap={options.overlap}")
        if options.min_remote_tokens is not None:
            arguments.append(f"--min-remote-tokens={options.min_remote_tokens}")
        return self._part("control", arguments)

    def sidecars(self) -> list[Part]:
        """Every sidecar. The last is the one on `--port`."""
        parts = [self._sidecar(*engine) for engine in self.options.engines]
        return sorted(parts, key=lambda part: part.name == _FRONT)

    def ffn_workers(self) -> list[Part]:
        pool = self.options.pool
        shared = [f"--control={self.addresses.control}", f"--ranks={pool.workers}"]
        shared += [self.options.model, "--", *self.defaults.arguments(pool.vllm_args)]
        return [self._part(name, ["ffn", f"--id={name}", *shared]) for name in self.options.workers]

    def _sidecar(self, name: str, role: str, given: Sequence[str]) -> Part:
        options, engine_log = self.options, self.state_dir / f"{name}.engine.log"
        port = self.addresses.clients.port if name == _FRONT else 0
        if options.pool.workers:
            given = ("--enforce-eager", *given)  # A CUDA graph cannot call an FFN worker.
        gpus = self.assignments.get(name, GpuAssignment())
        if gpus.memory:
            given = (f"{MEMORY_OPTION}={gpus.memory}", *given)
        arguments = (
            *("sidecar", f"--role={role}", f"--id={name}", f"--control={self.addresses.control}"),
            *(f"--listen={_HOST}:{port}", f"--engine-log={engine_log}"),
            *(f"--transport={options.transport}", *options.pool.sidecar_flags),
            *(f"--start-lock={self.state_dir / f'gpu-{place}.lock'}" for place in gpus.shared),
            *("--", "vllm", "serve", options.model, *self.defaults.arguments(given)),
        )
        return self._part(name, arguments, engine_log)

    def _part(self, name: str, arguments: Sequence[str], engine_log: Path | None = None) -> Part:
        gpus = self.assignments.get(name, GpuAssignment())
        cores = self.cores.get(name, CoreAssignment())
        return Part(name, tuple(arguments), self.state_dir / f"{name}.log", engine_log, gpus, cores)


def environment(defaults: EngineDefaults) -> Mapping[str, str]:
    return {
        **defaults.env,
        **{k: v for k, v in os.environ.items() if k not in _PER_PROCESS_VARIABLES},
    }
