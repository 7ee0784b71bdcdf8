"""Lets sidecars in a few at a time.

After a restart everyone joins at once, and each join is news to all who came before. Taken as they
come, a thousand would stall the loop until the last had given up and begun again. gRPC accepts
only one call in each turn of the loop, so the first thing is to keep those turns short until all
have been accepted. From then on they can be told that we are alive, and can wait.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from kvrelay_controlplane.shell.runtime import now

AT_ONCE = 16
_LULL = 0.05
_LONGEST_HOLD = 1.0


class JoinLimiter:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(AT_ONCE)
        self._last_queued = float("-inf")

    @asynccontextmanager
    async def turn(
        self, interval: float, reassure: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[None]:
        """Wait for a turn, and call `reassure` after every `interval` of that."""
        if self._turns.locked():
            self._last_queued = now()
        while not await self._take_within(interval):
            await reassure()
        began = now()
        try:
            yield
        finally:
            # So joins get half of the loop's time at most.
            pause = 2 * AT_ONCE * (now() - began)
            asyncio.get_running_loop().call_later(pause, self._pass_on, began + _LONGEST_HOLD)

    async def _take_within(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                return await self._turns.acquire()
        except TimeoutError:
            return False

    def _pass_on(self, latest: float) -> None:
        if now() < min(self._last_queued + _LULL, latest):
            asyncio.get_running_loop().call_later(_LULL, self._pass_on, latest)
        else:
            self._turns.release()
