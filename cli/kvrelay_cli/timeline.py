"""Draws an attempt: the prefill engine's compute above the decode engine's pulls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rich.text import Text

from kvrelay.v1.admin_pb2 import Attempt
from kvrelay.v1.types_pb2 import ChunkTimeline
from kvrelay_cli.output import milliseconds

_COMPUTE = Text("█", "blue")
_HIDDEN = Text("░", "green")
_EXPOSED = Text("▓", "red")

_MAX_ROWS = 12
_MAX_WIDTH = 120
_MIN_CELLS = 20
_KIND_WIDTH = len("compute ")
_TIME_WIDTH = len(" 100.00 s")


@dataclass(frozen=True, slots=True)
class _Bar:
    start_ms: float
    end_ms: float


@dataclass(frozen=True, slots=True)
class _Row:
    """One chunk, or several consecutive ones where there are too many to draw."""

    tokens: str
    compute: _Bar
    pull: _Bar


@dataclass(frozen=True, slots=True)
class _Axis:
    """Maps a range of time onto a line of `cells` characters."""

    start_ms: float
    end_ms: float
    cells: int

    def span(self, bar: _Bar) -> range:
        """The cells that `bar` covers: at least one, however brief it is."""
        scale = self.cells / ((self.end_ms - self.start_ms) or 1)
        first = min(round((bar.start_ms - self.start_ms) * scale), self.cells - 1)
        return range(first, max(round((bar.end_ms - self.start_ms) * scale), first + 1))


def draw(attempt: Attempt, exposed_ms: float, width: int) -> Text:
    """Draw an attempt that has chunks. `exposed_ms` is 0 for any attempt but a transfer's last."""
    rows = _rows(attempt.chunks)
    label_width = max(len("tokens"), *(len(row.tokens) for row in rows)) + 1
    margin = _KIND_WIDTH + label_width
    bars = [bar for row in rows for bar in (row.compute, row.pull)]
    axis = _Axis(
        start_ms=min(attempt.start_ms, *(bar.start_ms for bar in bars)),
        end_ms=max(bar.end_ms for bar in bars),
        cells=max(min(width, _MAX_WIDTH) - margin - _TIME_WIDTH, _MIN_CELLS),
    )

    def line(kind: str, row: _Row, bar: _Bar, glyph: Text, exposed: range = range(0)) -> Text:
        span = axis.span(bar)
        cells = [
            (_EXPOSED if cell in exposed else glyph) if cell in span else " "
            for cell in range(axis.cells)
        ]
        label = f"{kind if row is rows[0] else '':<{_KIND_WIDTH}}{row.tokens:<{label_width}}"
        took = f"{milliseconds(bar.end_ms - bar.start_ms):>{_TIME_WIDTH}}"
        return Text.assemble((label, "dim"), *cells, (took, "dim"))

    lines = [line("compute", row, row.compute, _COMPUTE) for row in rows]
    prefilled_ms = max(row.compute.end_ms for row in rows)
    for row in rows:
        is_exposed = exposed_ms and row.pull.end_ms > prefilled_ms
        exposed = axis.span(_Bar(prefilled_ms, row.pull.end_ms)) if is_exposed else range(0)
        lines.append(line("pull", row, row.pull, _HIDDEN, exposed))

    start, end = milliseconds(axis.start_ms), milliseconds(axis.end_ms)
    ruler = f"{'tokens':>{_KIND_WIDTH + len('tokens')}}".ljust(margin)
    ruler += f"{start} ".ljust(axis.cells - len(end) - 1, "─") + f" {end}"
    legend = Text.assemble(" " * margin, _COMPUTE, " prefill  ", _HIDDEN, " pull")
    if exposed_ms:
        legend += Text.assemble(", hidden  ", _EXPOSED, f" exposed: {milliseconds(exposed_ms)}")
    return Text("\n").join([Text(ruler, "dim"), *lines, legend])


def _rows(chunks: Sequence[ChunkTimeline]) -> list[_Row]:
    size = math.ceil(len(chunks) / _MAX_ROWS)
    groups = [chunks[first : first + size] for first in range(0, len(chunks), size)]
    return [
        _Row(
            tokens=f"{group[0].start_token}-{group[-1].end_token}",
            compute=_bar(group[0].compute_start_ms, group[-1].layer_computed_ms),
            pull=_bar(group[0].pull_start_ms, group[-1].layer_pulled_ms),
        )
        for group in groups
    ]


def _bar(start_ms: float, layers_ms: Sequence[float]) -> _Bar:
    return _Bar(start_ms, max([start_ms, *layers_ms]))
