"""`kvrelay adapters`."""

from typing import Annotated

import typer

from kvrelay.v1.admin_pb2 import AdapterStatus
from kvrelay_cli import output
from kvrelay_cli.admin import Control, Exit, Json, connected, fail
from kvrelay_cli.options import DEFAULT_CONTROL

app = typer.Typer(help="Load and unload LoRA adapters on every engine.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The name that requests give as their model.")]


@app.command("list")
def list_(control: Control = DEFAULT_CONTROL, json: Json = False) -> None:
    """List the adapters that were loaded with `load`."""
    with connected(control) as client:
        adapters = client.adapters()
    if json:
        output.print_json(adapters)
    else:
        output.print_table(("NAME", "MODEL", "PATH", "LOADED", "PROBLEM"), map(_row, adapters))


@app.command()
def load(
    name: Name,
    path: Annotated[str, typer.Argument(help="Its folder on every engine's host.")],
    # KVRELAY_MODEL is not read: in a sidecar's shell it is a path, and no served name.
    model: Annotated[
        str, typer.Option(help="The model that it adapts, if there are several.")
    ] = "",
    control: Control = DEFAULT_CONTROL,
    json: Json = False,
) -> None:
    """Load an adapter, or new weights under its name. Engines that start later load it too."""
    with connected(control) as client:
        status = client.load_adapter(name, path, model)
    if json:
        output.print_json(status)
    else:
        output.print_line(name, f"loaded on {_share(status)} instances")
    if status.failed:
        fail(Exit.WRONG_STATE, _problem(status))
    if status.loading:
        fail(Exit.TIMED_OUT, f"still loading on {', '.join(status.loading)}")


@app.command()
def unload(name: Name, control: Control = DEFAULT_CONTROL, json: Json = False) -> None:
    """Unload an adapter. Requests that have begun go on."""
    with connected(control) as client:
        status = client.unload_adapter(name)
    if json:
        output.print_json(status)
    if status.loaded:
        fail(Exit.TIMED_OUT, f"still loaded on {', '.join(status.loaded)}")
    if not json:
        output.print_line(name, "unloaded")


def _row(status: AdapterStatus) -> tuple[output.Cell, ...]:
    adapter = status.adapter
    return adapter.name, adapter.model, adapter.path, _share(status), _problem(status)


def _share(status: AdapterStatus) -> str:
    return (
        f"{len(status.loaded)} of {len(status.loaded) + len(status.loading) + len(status.failed)}"
    )


def _problem(status: AdapterStatus) -> str:
    return ": ".join(min(status.failed.items())) if status.failed else ""
