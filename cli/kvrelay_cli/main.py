"""The `kvrelay` command's entry point."""

import io
import sys
from importlib.metadata import version as installed_version
from typing import Annotated

import typer

from kvrelay_cli import adapters, instances, policy, requests, store, transfers
from kvrelay_cli.check.command import check
from kvrelay_cli.control import control
from kvrelay_cli.ffn import ffn
from kvrelay_cli.sidecar import sidecar
from kvrelay_cli.status import status
from kvrelay_cli.up.command import up
from kvrelay_core.errors import SetupError

# Help is plain text, because Typer's boxes cut defaults and variable names short at 80 columns.
app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(up)
app.command()(control)
app.command()(sidecar)
app.command()(ffn)
app.command()(status)
app.command()(check)
app.add_typer(instances.app, name="instances")
app.add_typer(requests.app, name="requests")
app.add_typer(transfers.app, name="transfers")
app.add_typer(adapters.app, name="adapters")
app.add_typer(policy.app, name="policy")
app.add_typer(store.app, name="store")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kvrelay {installed_version('kvrelay')}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Disaggregated prefill/decode serving for stock vLLM."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every locale can encode a timeline.
    try:
        app(prog_name="kvrelay")
    except SetupError as error:
        sys.exit(f"kvrelay: {error}")
