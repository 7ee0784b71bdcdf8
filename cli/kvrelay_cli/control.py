"""`kvrelay control`: run the control plane."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

import typer

from kvrelay_cli import options
from kvrelay_cli.options import option
from kvrelay_controlplane.base.policy import FIELDS, PolicyField
from kvrelay_core.address import Address
from kvrelay_core.errors import SetupError
from kvrelay_core.telemetry import LogFormat, set_up_logging

_POLICY_PANEL = "Policy (a flag overrides the stored value for this run)"


def _policy_option(field: PolicyField) -> inspect.Parameter:
    """The parameter from which Typer makes a field's flag. Its value is None unless it is given."""
    value_type: Any = type(field.default)
    if field.choices:
        value_type = Literal[*field.choices]
        default = next(word for word, value in field.choices.items() if value == field.default)
    elif value_type is bool:
        default = "on" if field.default else "off"
    else:
        default = str(field.default).removesuffix(".0") or "none"
    # Typer names the flag after the parameter, and gives a switch its --no- form too.
    flag = typer.Option(
        envvar=f"KVRELAY_{field.name.upper()}",
        help=field.spec.help,
        metavar="DURATION" if field.is_duration else None,
        parser=options.duration if field.is_duration else None,
        show_default=default,
        rich_help_panel=_POLICY_PANEL,
    )
    annotation = Annotated[value_type | None, flag]
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(field.name, kind, default=None, annotation=annotation)


def _with_policy_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer one option for each policy field in place of the command's `**policy`."""
    *own, _ = inspect.signature(command).parameters.values()
    signature = inspect.Signature([*own, *map(_policy_option, FIELDS.values())])
    command.__signature__ = signature  # type: ignore[attr-defined]
    return command


@_with_policy_options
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
    **policy: Any,
) -> None:
    """Run the control plane, which pairs instances and tracks every transfer."""
    # Imported here, so that the admin commands start without loading the server.
    from kvrelay_controlplane.shell.server import Config, run
    from kvrelay_controlplane.shell.store import open_store
    from kvrelay_core.credentials import ADMIN_TOKEN, ClusterCredentials, Token

    flags = {name: value for name, value in policy.items() if value is not None}
    address = Address.parse(listen)
    config = Config(
        listen=address,
        http=Address.parse(http) if http else _next_port(address),
        store=open_store(store),
        policy={name: FIELDS[name].choices.get(value, value) for name, value in flags.items()},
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
