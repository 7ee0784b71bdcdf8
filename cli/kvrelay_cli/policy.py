"""`kvrelay policy`."""

import re
from typing import Annotated, Any

import typer
from google.protobuf.descriptor import FieldDescriptor

from kvrelay.v1.admin_pb2 import Policy
from kvrelay_cli import output
from kvrelay_cli.admin import Control, Exit, Json, connected, fail, parse_word
from kvrelay_cli.options import DEFAULT_CONTROL
from kvrelay_core.timing import duration

app = typer.Typer(help="Read and change timeouts and thresholds.", no_args_is_help=True)

_FIELDS = Policy.DESCRIPTOR.fields_by_name
_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?|\.\d+)(ms|s|m|)")
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60}
_MAX_UINT32 = 2**32 - 1


@app.command()
def get(control: Control = DEFAULT_CONTROL, json: Json = False) -> None:
    """Show the policy in force."""
    with connected(control) as client:
        _print(client.policy(), json)


@app.command("set")
def set_(
    settings: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME=VALUE...",
            help="Such as overlap=chunk or stall_timeout=2.5s.",
            autocompletion=lambda: [f"{name}=" for name in _FIELDS],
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
        if name not in _FIELDS:
            fail(Exit.INVALID, f"the policy has no {name!r}; it has {', '.join(_FIELDS)}")
        try:
            values[name] = _parse(name, text)
        except typer.BadParameter as error:
            fail(Exit.INVALID, f"{name}: {error.message}")
    with connected(control) as client:
        _print(client.update_policy(Policy(**values), *values), json)


def _parse(name: str, text: str) -> Any:
    field: Any = _FIELDS[name]
    match field.type:
        case FieldDescriptor.TYPE_ENUM:
            return parse_word(field.enum_type, text)
        case FieldDescriptor.TYPE_BOOL:
            if text in ("true", "false"):
                return text == "true"
            expected = "true or false"
        case FieldDescriptor.TYPE_MESSAGE:
            if parts := _DURATION.fullmatch(text):
                return duration(float(parts[1]) * _UNIT_SECONDS[parts[2]])
            expected = "a duration, such as 500ms, 2.5s or 1m"
        case _:
            if re.fullmatch(r"\d{1,10}", text) and int(text) <= _MAX_UINT32:
                return int(text)
            expected = f"a whole number from 0 to {_MAX_UINT32}"
    raise typer.BadParameter(f"{text!r} is not {expected}")


def _print(policy: Policy, json: bool) -> None:
    if json:
        output.print_json(policy)
    else:
        output.print_fields({k: str(v).lower() for k, v in output.as_json(policy).items()})
