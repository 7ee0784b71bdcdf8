"""Options that can also be set in the environment, as `KVRELAY_<OPTION>`."""

import math
from typing import Annotated, Any

import typer

from kvrelay_core.address import Address
from kvrelay_core.errors import SetupError
from kvrelay_core.telemetry import LogFormat

DEFAULT_CONTROL = "127.0.0.1:7070"


def option(name: str, meaning: str, metavar: str | None = None, **limits: Any) -> Any:
    envvar = f"KVRELAY_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=envvar, help=meaning, metavar=metavar, **limits)


def _number(seconds: float) -> float:
    if math.isnan(seconds):
        raise SetupError("--drain-timeout must be a number of seconds")
    return seconds


# The options that sidecars and FFN workers share.
ControlPlanes = Annotated[
    str, option("control", "The control planes. Their leader is followed.", "HOST:PORT[,...]")
]
InstanceId = Annotated[str, option("id", "The instance's name. Default: HOSTNAME:PORT.", "NAME")]
DrainTimeout = Annotated[
    float,
    option(
        "drain-timeout",
        "How long SIGTERM waits for work to end.",
        "SECONDS",
        min=0,
        callback=_number,
    ),
]
Insecure = Annotated[bool, option("insecure", "Listen beyond loopback without credentials.")]
Logs = Annotated[LogFormat, option("log-format", "How log lines are written.")]


def addresses(text: str) -> tuple[Address, ...]:
    return tuple(Address.parse(address.strip()) for address in text.split(","))
