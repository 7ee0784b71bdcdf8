"""The `kvrelay` command's entry point."""

import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from kvrelay_core.errors import SetupError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def root() -> None:
    """Disaggregated prefill/decode serving for stock vLLM."""


for name in ("control", "sidecar"):
    if find_spec(f"kvrelay_cli.{name}"):
        app.command()(getattr(import_module(f"kvrelay_cli.{name}"), name))


def main() -> None:
    try:
        app(prog_name="kvrelay")
    except SetupError as error:
        sys.exit(f"kvrelay: {error}")
