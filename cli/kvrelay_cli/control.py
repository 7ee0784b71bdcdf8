"""`kvrelay control`: run the control plane."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import typer

from kvrelay_cli import options
from kvrelay_cli.options import option
from kvrelay_core.address import Address
from kvrelay_core.errors import SetupError
from kvrelay_core.telemetry import LogFormat, set_up_logging

_POLICY = "Policy (a flag overrides the stored value for this run)"


def _policy(name: str, help: str, default: str, **settings: Any) -> Any:
    # With no name given, a switch also gets its --no- form.
    envvar = f"KVRELAY_{name.upper()}"
    return typer.Option(
        envvar=envvar, help=help, show_default=default, rich_help_panel=_POLICY, **settings
    )


def _seconds(name: str, help: str, default: str) -> Any:
    return _policy(name, help, default, metavar="SECONDS")


def control(
    listen: Annotated[
        str, option("listen", "For sidecars and the admin API.", metavar="HOST:PORT")
    ] = options.DEFAULT_CONTROL,
    http: Annotated[
        str,
        option(
            "http",
            "For the status page, /metrics and /health. Port 0 takes any that is free.",
            metavar="HOST:PORT",
            show_default="the port after --listen's",
        ),
    ] = "",
    store: Annotated[
        str,
        option(
            "store",
            "Where drains, roles and policy changes are kept: sqlite:///FILE, or for several "
            "control planes etcd://HOST:PORT[,...][/PREFIX].",
            metavar="URL",
            show_default="kvrelay/control.db under XDG_STATE_HOME",
        ),
    ] = "",
    advertise: Annotated[
        str,
        option(
            "advertise",
            "The name that operators are given for this control plane.",
            metavar="HOST",
            show_default="--listen's host, or for a wildcard this host's name",
        ),
    ] = "",
    insecure: options.Insecure = False,
    log_format: options.Logs = LogFormat.TEXT,
    overlap: Annotated[
        Literal["layer", "chunk", "none"] | None,
        _policy("overlap", "How early pulls start.", "layer"),
    ] = None,
    min_remote_tokens: Annotated[
        int | None,
        _policy(
            "min_remote_tokens",
            "An engine that lacks fewer tokens of a prompt answers alone.",
            "256",
        ),
    ] = None,
    strategy: Annotated[
        Literal["lowest_cost", "least_loaded"] | None,
        _policy("strategy", "How instances are chosen.", "lowest_cost"),
    ] = None,
    rebalance: Annotated[
        bool | None, _policy("rebalance", "Change roles when the mix of work shifts.", "off")
    ] = None,
    rebalance_interval: Annotated[
        float | None, _seconds("rebalance_interval", "How long an imbalance must last.", "60")
    ] = None,
    min_prefill: Annotated[
        int | None, _policy("min_prefill", "The fewest prefill instances to keep per model.", "1")
    ] = None,
    min_decode: Annotated[
        int | None, _policy("min_decode", "The fewest decode instances to keep per model.", "1")
    ] = None,
    queue_timeout: Annotated[
        float | None,
        _seconds("queue_timeout", "The longest wait for admission, or in an engine.", "120"),
    ] = None,
    stall_timeout: Annotated[
        float | None, _seconds("stall_timeout", "How long a pull may make no progress.", "30")
    ] = None,
    silence_timeout: Annotated[
        float | None, _seconds("silence_timeout", "How long an instance may say nothing.", "4")
    ] = None,
    max_attempts: Annotated[
        int | None, _policy("max_attempts", "The most attempts per transfer.", "3")
    ] = None,
    on_failure: Annotated[
        Literal["recompute", "fail"] | None,
        _policy("on_failure", "What happens after the last attempt.", "recompute"),
    ] = None,
    max_queued: Annotated[
        int | None, _policy("max_queued", "The most requests that wait for admission.", "1024")
    ] = None,
    checksum: Annotated[bool | None, _policy("checksum", "Verify pulled bytes.", "off")] = None,
    link_failure_threshold: Annotated[
        int | None,
        _policy("link_failure_threshold", "Failures in a row that take a link out of use.", "3"),
    ] = None,
    link_probe_interval: Annotated[
        float | None, _seconds("link_probe_interval", "How long such a link rests.", "10")
    ] = None,
    history_size: Annotated[
        int | None, _policy("history_size", "How many finished transfers are kept.", "10000")
    ] = None,
    trace_layers: Annotated[
        bool | None, _policy("trace_layers", "Give traces a span for each layer.", "off")
    ] = None,
) -> None:
    """Run the control plane, which pairs instances and tracks every transfer."""
    # Imported here, so that the admin commands start without them.
    from kvrelay.v1.admin_pb2 import OnFailure, Strategy
    from kvrelay.v1.types_pb2 import Overlap
    from kvrelay_controlplane.shell.server import Config, run
    from kvrelay_controlplane.shell.store import open_store
    from kvrelay_core.credentials import ADMIN_TOKEN, ClusterCredentials, Token
    from kvrelay_core.names import words

    flags = {
        "overlap": overlap and words(Overlap.DESCRIPTOR)[overlap],
        "min_remote_tokens": min_remote_tokens,
        "strategy": strategy and words(Strategy.DESCRIPTOR)[strategy],
        "rebalance": rebalance,
        "rebalance_interval": rebalance_interval,
        "min_prefill": min_prefill,
        "min_decode": min_decode,
        "queue_timeout": queue_timeout,
        "stall_timeout": stall_timeout,
        "silence_timeout": silence_timeout,
        "max_attempts": max_attempts,
        "on_failure": on_failure and words(OnFailure.DESCRIPTOR)[on_failure],
        "max_queued": max_queued,
        "checksum": checksum,
        "link_failure_threshold": link_failure_threshold,
        "link_probe_interval": link_probe_interval,
        "history_size": history_size,
        "trace_layers": trace_layers,
    }
    address = Address.parse(listen)
    config = Config(
        listen=address,
        http=Address.parse(http) if http else _next_port(address),
        store=open_store(store),
        policy={name: value for name, value in flags.items() if value is not None},
        credentials=ClusterCredentials.from_env(),
        admin_token=Token.from_env(ADMIN_TOKEN),
        insecure=insecure,
        advertise=advertise,
    )
    set_up_logging(log_format)
    run(config)


def _next_port(address: Address) -> Address:
    if address.port == 65535:
        raise SetupError("no port follows 65535: name the status page's with --http")
    return replace(address, port=address.port and address.port + 1)
