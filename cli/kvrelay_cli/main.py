"""The `kvrelay` command's entry point."""

import sys

import typer

from kvrelay_core.errors import SetupError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)


def main() -> None:
    try:
        app()
    except SetupError as error:
        sys.exit(f"kvrelay: {error}")
