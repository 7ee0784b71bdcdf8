"""Options that can also be set in the environment, as `KVRELAY_<OPTION>`."""

import math
from typing import Annotated, Any

import typer

from kvrelay_core.address import Address
from kvrelay_core.telemetry import LogFormat
from kvrelay_core.timing import parse_seconds

DEFAULT_CONTROL = "127.0.0.1:7070"


def option(name: str, meaning: str, metavar: str | None = None, **limits: Any) -> Any:
    envvar = f"KVRELAY_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=envvar, help=meaning, metavar=metavar, **limits)


def duration_option(name: str, meaning: str, least: float = 0, most: float = math.inf) -> Any:
    def parse(text: str) -> float:
        if not least <= (seconds := duration(text)) <= most:
            raise typer.BadParameter(f"{text} is not from {least:g} to {most:g} seconds")
        return seconds

    return option(name, meaning, "DURATION", parser=parse)


def duration(text: str | float) -> float:
    """Typer also passes an option's default through its parser."""
    try:
        return parse_seconds(str(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


# The options that sidecars and FFN workers share.
ControlPlanes = Annotated[
    str, option("control", "The control planes. Their leader is followed.", "HOST:PORT[,...]")
]
InstanceId = Annotated[str, option("id", "The instance's name. Default: HOSTNAME:PORT.", "NAME")]
DrainTimeout = Annotated[
    float, duration_option("drain-timeout", "How long SIGTERM waits for work to end.")
]
Insecure = Annotated[bool, option("insecure", "Listen beyond loopback without credentials.")]
Logs = Annotated[LogFormat, option("log-format", "How log lines are written.")]


def addresses(text: str) -> tuple[Address, ...]:
    return tuple(map(Address.parse, text.split(",")))
