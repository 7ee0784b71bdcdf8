"""`kvrelay policy`."""

import re
from typing import Annotated, Any

import typer

from kvrelay.v1.admin_pb2 import Policy
from kvrelay_cli import output
from kvrelay_cli.admin import Control, Exit, Json, connected, fail, parse_word
from kvrelay_cli.options import DEFAULT_CONTROL, duration
from kvrelay_controlplane.base.policy import FIELDS, PolicyField, changes_to_proto

app = typer.Typer(help="Read and change timeouts and thresholds.", no_args_is_help=True)

_MAX_UINT32 = 2**32 - 1
# Typer does not wrap a paragraph that begins with a line of \b.
_FIELD_LIST = "\b\nFields:\n" + "\n".join(f"  {n:24}{f.spec.help}" for n, f in FIELDS.items())


@app.command()
def get(control: Control = DEFAULT_CONTROL, json: Json = False) -> None:
    """Show the policy in force."""
    with connected(control) as client:
        _print(client.policy(), json)


@app.command("set", epilog=_FIELD_LIST)
def set_(
    settings: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME=VALUE...",
            help="Such as overlap=chunk or stall_timeout=2.5s.",
            autocompletion=lambda: [f"{name}=" for name in FIELDS],
        ),
    ],
    control: Control = DEFAULT_CONTROL,
    json: Json = False,
) -> None:
    """Change the policy. The changes apply together or not at all."""
    values = {}
    for setting in settings:
        name, _, text = setting.partition("=")
        name = name.replace("-", "_")
        if name not in FIELDS:
            fail(Exit.INVALID, f"the policy has no {name!r}; it has {', '.join(FIELDS)}")
        try:
            values[name] = _parse(FIELDS[name], text)
        except typer.BadParameter as error:
            fail(Exit.INVALID, f"{name}: {error.message}")
    with connected(control) as client:
        _print(client.update_policy(changes_to_proto(values), *values), json)


def _parse(field: PolicyField, text: str) -> Any:
    """Check only the form of a value. The control plane checks its range."""
    if field.choices:
        return parse_word(field.choices, text)
    if isinstance(field.default, bool):
        if text in ("true", "false"):
            return text == "true"
        expected = "true or false"
    elif field.is_duration:
        return min(duration(text), _MAX_UINT32)  # A Duration cannot hold infinity.
    elif isinstance(field.default, str):
        return text
    else:
        if re.fullmatch(r"\d{1,10}", text) and int(text) <= _MAX_UINT32:
            return int(text)
        expected = f"a whole number from 0 to {_MAX_UINT32}"
    raise typer.BadParameter(f"{text!r} is not {expected}")


def _print(policy: Policy, json: bool) -> None:
    if json:
        output.print_json(policy)
    else:
        values = output.as_json(policy).items()
        output.print_fields({k: v if isinstance(v, str) else str(v).lower() for k, v in values})
