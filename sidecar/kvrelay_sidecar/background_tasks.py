"""Background work that lasts as long as the sidecar does."""

import asyncio
from collections.abc import Coroutine
from typing import Any, NoReturn, Self


class BackgroundTasks:
    """Unlike a task group's, these stop one at a time, the newest first."""

    def __init__(self) -> None:
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """A chore ends only with an error that the sidecar cannot survive. This has the first."""
        self._tasks: list[asyncio.Task[NoReturn]] = []

    def keep_running(self, work: Coroutine[Any, Any, NoReturn]) -> None:
        self._tasks.append(asyncio.create_task(work))
        self._tasks[-1].add_done_callback(self._ended)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        while self._tasks:
            task = self._tasks.pop()
            task.cancel()
            await asyncio.wait([task])

    def _ended(self, task: asyncio.Task[NoReturn]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self.failure.done():
            self.failure.set_exception(error)
