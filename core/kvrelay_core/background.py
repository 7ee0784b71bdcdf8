"""Runs asyncio code in a process whose main thread is busy with a model."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from typing import Any


class LoopThread:
    """Runs one coroutine on an event loop and a thread of their own, until it is cancelled."""

    def __init__(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        self.loop = asyncio.new_event_loop()
        self._task = self.loop.create_task(work)
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def cancel(self, timeout: float) -> None:
        """Cancel the coroutine, and wait up to `timeout` seconds for it to clean up."""
        self.loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(timeout)

    def _run(self) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            self.loop.run_until_complete(self._task)
