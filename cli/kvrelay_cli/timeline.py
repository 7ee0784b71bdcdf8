"""Draws an attempt: the prefill engines' compute above the decode engine's pulls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rich.text import Text

from kvrelay.v1.admin_pb2 import Attempt, StripeTimeline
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


def draw(
    attempt: Attempt, exposed_ms: float, width: int, stripes: Sequence[StripeTimeline] = ()
) -> Text:
    """Draw an attempt that has chunks. `exposed_ms` is 0 for any attempt but a transfer's last.

    If the attempt's prompt was computed in `stripes`, they take the place of its chunks' compute.
    """
    rows = _rows(attempt.chunks)
    computes = [
        (
            f"{it.start_token}-{it.end_token} {it.instance}",
            _Bar(it.compute_start_ms, it.compute_end_ms),
        )
        for it in stripes
    ] or [(row.tokens, row.compute) for row in rows]
    pulls = [(row.tokens, row.pull) for row in rows]
    label_width = max(len("tokens"), *(len(label) for label, _ in computes + pulls)) + 1
    margin = _KIND_WIDTH + label_width
    bars = [bar for _, bar in computes + pulls]
    axis = _Axis(
        start_ms=min(attempt.start_ms, *(bar.start_ms for bar in bars)),
        end_ms=max(bar.end_ms for bar in bars),
        cells=max(min(width, _MAX_WIDTH) - margin - _TIME_WIDTH, _MIN_CELLS),
    )

    def line(kind: str, tokens: str, bar: _Bar, glyph: Text, exposed: range = range(0)) -> Text:
        span = axis.span(bar)
        cells = [
            (_EXPOSED if cell in exposed else glyph) if cell in span else " "
            for cell in range(axis.cells)
        ]
        label = f"{kind:<{_KIND_WIDTH}}{tokens:<{label_width}}"
        took = f"{milliseconds(bar.end_ms - bar.start_ms):>{_TIME_WIDTH}}"
        return Text.assemble((label, "dim"), *cells, (took, "dim"))

    lines = [line("" if n else "compute", *it, _COMPUTE) for n, it in enumerate(computes)]
    prefilled_ms = max(row.compute.end_ms for row in rows)
    for n, (tokens, bar) in enumerate(pulls):
        is_exposed = exposed_ms and bar.end_ms > prefilled_ms
        exposed = axis.span(_Bar(prefilled_ms, bar.end_ms)) if is_exposed else range(0)
        lines.append(line("" if n else "pull", tokens, bar, _HIDDEN, exposed))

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
