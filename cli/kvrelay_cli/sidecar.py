"""`kvrelay sidecar`: run one instance."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from kvrelay.v1.types_pb2 import Role
from kvrelay_cli import expert_options, options
from kvrelay_cli.options import duration_option, option
from kvrelay_core.address import Address, parse_host
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.engine_config import Transport
from kvrelay_core.errors import SetupError
from kvrelay_core.experts_config import Split
from kvrelay_core.telemetry import LogFormat, set_up_logging
from kvrelay_sidecar.config import (
    DEFAULT_DRAIN_TIMEOUT,
    DEFAULT_IDLE_TIMEOUT,
    DEFAULT_MAX_BODY_BYTES,
    DEFAULT_NODE_PORT,
    DEFAULT_WRITE_TIMEOUT,
    SidecarConfig,
)
from kvrelay_sidecar.engine.flags import ServerFlags

log = logging.getLogger(__name__)


class RoleName(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    BOTH = "both"


def sidecar(
    context: typer.Context,
    role: Annotated[RoleName, option("role", "The work that this instance is given.")],
    control: options.ControlPlanes = options.DEFAULT_CONTROL,
    engine_command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- vllm serve MODEL ...]", help="The engine to start and keep running."
        ),
    ] = None,
    engine_url: Annotated[
        str, option("engine-url", "Attach to this running engine instead.", "URL")
    ] = "",
    instance_id: options.InstanceId = "",
    listen: Annotated[
        str,
        option(
            "listen", "Where clients connect. Else the engine's --host and --port say.", "HOST:PORT"
        ),
    ] = "127.0.0.1:8000",
    peer_listen: Annotated[
        str,
        option(
            "peer-listen",
            "Where other sidecars send legs. Default: any free port on --listen's host.",
            "HOST:PORT",
        ),
    ] = "",
    kv_listen: Annotated[
        str,
        option(
            "kv-listen",
            "Where other engines read KV. Default: any free port on --listen's host.",
            "HOST:PORT",
        ),
    ] = "",
    advertise: Annotated[
        str,
        option(
            "advertise",
            "The host that others use for these three. Default: the bound host, "
            "or for a wildcard this host's own address.",
            "HOST",
        ),
    ] = "",
    kv_advertise: Annotated[
        str, option("kv-advertise", "Where others reach --kv-listen, if elsewhere.", "HOST:PORT")
    ] = "",
    connector_listen: Annotated[
        str,
        option(
            "connector-listen",
            "Where the engine's connector attaches. Default: a private Unix socket, "
            "or 127.0.0.1:7072 with --engine-url.",
            "HOST:PORT|unix:PATH",
        ),
    ] = "",
    node_port: Annotated[
        int,
        option(
            "node-port",
            "For an engine that spans hosts: the port on its --master-addr at which the other "
            "nodes' sidecars reach the first.",
            "PORT",
            min=1,
            max=65535,
        ),
    ] = DEFAULT_NODE_PORT,
    start_lock: Annotated[
        list[Path] | None,
        option(
            "start-lock",
            "Lock this file while the engine loads, so that engines which share a GPU take turns. "
            "Repeat it for several GPUs.",
            "FILE",
        ),
    ] = None,
    ranks: Annotated[
        int | None, option("ranks", "The workers that DP x TP x PP must come to.", "N", min=1)
    ] = None,
    transport: Annotated[
        Transport, option("transport", "What carries KV, if the other end has it. Else TCP does.")
    ] = "tcp",
    remote_experts: expert_options.RemoteExperts = False,
    micro_batches: expert_options.MicroBatches = 1,
    split_by: expert_options.SplitBy = Split.REQUEST,
    ffn_timeout: expert_options.FfnTimeout = expert_options.DEFAULTS.timeout,
    ffn_deadline: expert_options.FfnDeadline = expert_options.DEFAULTS.deadline,
    engine_log: Annotated[
        Path | None,
        option("engine-log", "Append the engine's output here, not to stderr.", "FILE"),
    ] = None,
    drain_timeout: options.DrainTimeout = DEFAULT_DRAIN_TIMEOUT,
    max_body_bytes: Annotated[
        int, option("max-body-bytes", "The largest request body.", "N", min=1)
    ] = DEFAULT_MAX_BODY_BYTES,
    max_held_bytes: Annotated[
        int | None,
        option(
            "max-held-bytes",
            "The most that the bodies of all requests in progress may come to. "
            "Default: 512 MiB, or 8 times --max-body-bytes if that is more.",
            "N",
            min=1,
        ),
    ] = None,
    write_timeout: Annotated[
        float,
        duration_option(
            "write-timeout",
            "Disconnect a client that reads nothing of its answer for this long.",
            0.1,
            86_400,
        ),
    ] = DEFAULT_WRITE_TIMEOUT,
    idle_timeout: Annotated[
        float,
        duration_option(
            "idle-timeout",
            "Close a client's idle connection after this long. Exceed your load balancer's.",
            0.1,
            86_400,
        ),
    ] = DEFAULT_IDLE_TIMEOUT,
    no_connector: Annotated[
        bool,
        option(
            "no-connector",
            "Leave kvrelay's connector out, for a model that it refuses. "
            "The engine then only answers whole requests.",
        ),
    ] = False,
    insecure: options.Insecure = False,
    log_format: options.Logs = LogFormat.TEXT,
) -> None:
    """Run an engine as an instance of the cluster, and serve clients.

    SIGTERM drains first. SIGINT, or a second SIGTERM, stops at once.
    """
    from kvrelay_sidecar.sidecar import run

    if bool(engine_command) == bool(engine_url):
        raise SetupError("give either --engine-url URL or `-- vllm serve MODEL ...`")
    if engine_url:
        _check_engine_url(engine_url)
        if start_lock:
            raise SetupError("--start-lock needs an engine that the sidecar starts: remove it")
    if max_held_bytes and max_held_bytes < max_body_bytes:
        raise SetupError(f"--max-held-bytes must be at least --max-body-bytes, {max_body_bytes}")
    set_up_logging(log_format)
    source = context.get_parameter_source("listen")
    is_given = source is not None and source.name != "DEFAULT"
    clients = _client_address(Address.parse(listen), engine_command or [], is_given=is_given)
    any_port = Address(clients.host, 0)
    config = SidecarConfig(
        role=Role.Value(f"ROLE_{role.name}"),
        control=options.addresses(control),
        listen=clients,
        peer_listen=Address.parse(peer_listen) if peer_listen else any_port,
        kv_listen=Address.parse(kv_listen) if kv_listen else any_port,
        engine_command=tuple(engine_command or ()),
        engine_url=engine_url,
        engine_log=engine_log,
        instance_id=instance_id,
        advertise=advertise,
        kv_advertise=Address.parse(kv_advertise) if kv_advertise else None,
        connector_listen=connector_listen,
        node_port=node_port,
        start_locks=tuple(start_lock or ()),
        ranks=ranks,
        transport=transport,
        experts=expert_options.experts_config(
            remote_experts, micro_batches, split_by, ffn_timeout, ffn_deadline
        ),
        drain_timeout=drain_timeout,
        max_body_bytes=max_body_bytes,
        max_held_bytes=max_held_bytes,
        write_timeout=write_timeout,
        idle_timeout=idle_timeout,
        has_connector=not no_connector,
        insecure=insecure,
        credentials=ClusterCredentials.from_env(),
    )
    run(config)


def _client_address(listen: Address, engine_command: list[str], *, is_given: bool) -> Address:
    """Where clients connect: at --listen if it `is_given`, or else where plain vLLM would be."""
    flags = ServerFlags.of(engine_command)
    host = parse_host(flags.host) if flags.host else listen.host
    port = listen.port if flags.port is None else flags.port
    from_flags = Address.parse(str(Address(host, port)))  # Parsing checks the port's range.
    if is_given and from_flags != listen:
        log.warning("--listen %s overrides the engine's --host and --port", listen)
    return listen if is_given else from_flags


def _check_engine_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise SetupError("--engine-url must look like http://127.0.0.1:8200")
