"""`kvrelay store`."""

from typing import Annotated

import typer

from kvrelay_core.errors import SetupError

app = typer.Typer(no_args_is_help=True, help="Work on a store, with its control planes stopped.")


@app.command()
def copy(
    source: Annotated[str, typer.Argument(metavar="FROM_URL", help="It is left as it is.")],
    target: Annotated[str, typer.Argument(metavar="TO_URL", help="Nothing in it is overwritten.")],
) -> None:
    """Copy drains, roles, adapters and policy between stores, named as for `control --store`."""
    # Imported here, so that the admin commands start without loading the stores.
    from kvrelay_controlplane.shell.store import copying, open_store
    from kvrelay_controlplane.shell.store.base import StoreError

    try:
        saved = copying.copy(open_store(source), open_store(target))
    except StoreError as error:
        raise SetupError(f"the copy is not complete, and can be run again: {error}") from error
    print(f"copied: instances {len(saved.decisions)}, policy fields {len(saved.whole_policy)}")
