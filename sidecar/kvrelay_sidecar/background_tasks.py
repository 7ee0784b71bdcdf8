"""Background work that lasts as long as the sidecar does."""

import asyncio
from collections.abc import Coroutine
from typing import Any, NoReturn, Self


class BackgroundTasks:
    """Tasks that run until the context exits.

    Unlike those of an `asyncio.TaskGroup`, they are then stopped one at a time, the newest first.
    """

    def __init__(self) -> None:
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Gets the first error that any task raises. The sidecar cannot survive one."""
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
