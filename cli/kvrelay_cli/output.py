"""Printing for people and for programs.

Strings from the cluster are never treated as markup or as terminal escape codes.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from google.protobuf.descriptor import EnumDescriptor, FieldDescriptor
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvrelay_controlplane.base.policy import STRATEGIES
from kvrelay_core.names import word

_STATE_STYLES = {
    "ready": "green",
    "completed": "green",
    "answered": "green",
    "sound": "green",
    "inconclusive": "yellow",
    "draining": "yellow",
    "recomputed": "yellow",
    "unanswered": "yellow",
    "refused": "red",
    "resting": "red",
    "silent": "red",
    "evicted": "red",
    "failed": "red",
    "unsound": "red",
}

Cell = str | int | Text


def as_json(message: Message) -> dict[str, Any]:
    """`message` with every field present, enums as words and absent messages as None.

    Protobuf's own JSON differs in all three, and quotes 64-bit integers.
    """
    result: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if isinstance(value, Mapping):
            result[field.name] = dict(sorted(value.items()))
        elif isinstance(value, Message) and not message.HasField(field.name):
            result[field.name] = None
        else:
            result[field.name] = _json_value(field, value)
    return result


def _json_value(field: Any, value: Any) -> Any:
    if isinstance(value, Duration | Timestamp):
        return value.ToJsonString()
    if isinstance(value, Message):
        return as_json(value)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_json_value(field, item) for item in value]
    if field.type == FieldDescriptor.TYPE_ENUM:
        registered = STRATEGIES if field.enum_type.name == "Strategy" else {}
        return next((k for k, v in registered.items() if v == value), word(field.enum_type, value))
    if field.type == FieldDescriptor.TYPE_FLOAT:
        return float(f"{value:.7g}")  # Further digits are noise from widening 32 bits.
    return value


def print_json(value: Message | Iterable[Message]) -> None:
    plain = as_json(value) if isinstance(value, Message) else [as_json(item) for item in value]
    print(json.dumps(plain, indent=2))


def print_json_line(value: dict[str, Any]) -> None:
    print(json.dumps(value), flush=True)


def printable(text: str) -> str:
    """`text` on one line, with anything that a terminal would act on spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def cell(value: Cell) -> Text:
    if isinstance(value, Text):
        return value
    return Text(f"{value:,}" if isinstance(value, int) else printable(value))


def state(enum: EnumDescriptor, value: int) -> Text:
    return styled(word(enum, value))


def styled(name: str) -> Text:
    return Text(name, _STATE_STYLES.get(name, ""))


def milliseconds(ms: float) -> str:
    if ms >= 1000:
        return f"{ms / 1000:,.2f} s"
    return f"{ms:.0f} ms" if ms >= 100 else f"{ms:.1f} ms"


def print_line(*cells: Cell) -> None:
    Console().print(Text("  ").join(cell(value) for value in cells if value), soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(cell, row))
    # Ids get copied and piped, so a row is never cut or folded to fit the terminal.
    Console(width=1 << 16).print(table)


def print_fields(fields: Mapping[str, Cell]) -> None:
    """Names beside their values. Empty values are left out."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in fields.items():
        if value != "":
            grid.add_row(cell(name), cell(value))
    Console().print(grid)
