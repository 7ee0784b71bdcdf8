"""Options that can also be set in the environment, as `KVRELAY_<OPTION>`."""

from typing import Any

import typer


def option(name: str, meaning: str, metavar: str | None = None, **limits: Any) -> Any:
    envvar = f"KVRELAY_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=envvar, help=meaning, metavar=metavar, **limits)
