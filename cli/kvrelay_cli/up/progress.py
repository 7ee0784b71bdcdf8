"""Shows that engines are loading: a live table on a terminal, and plain lines elsewhere."""

import time
from collections.abc import Mapping, Sequence
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from kvrelay_cli.up.children import tail
from kvrelay_cli.up.plan import Part

_REMINDER_SECONDS = 15


class Progress:
    """A context manager that shows which parts have loaded, each time that it is updated."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = sorted(parts, key=lambda part: part.name)
        self._start = self._last_line = time.monotonic()
        self._loaded: set[str] = set()
        self._spinner = Spinner("dots")
        console = Console()
        self._live = Live(console=console, auto_refresh=False) if console.is_interactive else None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def update(self, loaded: Mapping[str, str]) -> None:
        """`loaded` has the state of each instance whose engine is up."""
        if self._live:
            self._live.update(self._table(loaded), refresh=True)
            return
        for name in sorted(loaded.keys() - self._loaded):
            self._say(f"{name} is {loaded[name]}")
        self._loaded = set(loaded)
        if time.monotonic() - self._last_line >= _REMINDER_SECONDS:
            loading = [part.name for part in self._parts if part.name not in loaded]
            self._say(f"still loading: {', '.join(loading)}")

    def _table(self, loaded: Mapping[str, str]) -> Table:
        table = Table.grid(padding=(0, 1), expand=True)
        for _ in range(3):
            table.add_column(no_wrap=True)
        table.add_column(no_wrap=True, ratio=1, style="dim")
        for part in self._parts:
            if part.name in loaded:
                table.add_row(Text("✓", "green"), part.name, loaded[part.name])
            else:
                lines = tail(part.engine_log or part.log) or [""]
                table.add_row(self._spinner, part.name, self._elapsed(), Text(lines[-1]))
        return table

    def _say(self, text: str) -> None:
        self._last_line = time.monotonic()
        print(f"[{self._elapsed():>5}] {text}", flush=True)

    def _elapsed(self) -> str:
        return f"{time.monotonic() - self._start:.0f} s"
