"""Limits how many sidecars join at a time.

After a restart every sidecar joins at once, and each join is broadcast to all that joined before.
Handled as they arrive, a thousand joins would stall the event loop until the last sidecars had
timed out and begun again. gRPC accepts only one call in each iteration of the loop, so iterations
must stay short until every call has been accepted. Once its call is accepted, a sidecar can be sent
heartbeats, and can wait for as long as it takes.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from kvrelay_controlplane.shell.runtime import now

AT_ONCE = 16
_QUIET_SECONDS = 0.05
"""No slot is freed until this long after the last join was queued, so that gRPC accepts all."""
_MAX_HOLD_SECONDS = 1.0
"""The limit on that wait, counted from when the slot was taken."""


class JoinLimiter:
    """Has `AT_ONCE` slots, which joins get in their order of arrival."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._last_queued = float("-inf")

    @asynccontextmanager
    async def slot(
        self, interval: float, heartbeat: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[None]:
        """Wait for a slot, and call `heartbeat` after every `interval` seconds of waiting."""
        if self._slots.locked():
            self._last_queued = now()
        while not await self._take_within(interval):
            await heartbeat()
        began = now()
        try:
            yield
        finally:
            # Keeping the slot for this long limits joins to half of the loop's time.
            pause = 2 * AT_ONCE * (now() - began)
            asyncio.get_running_loop().call_later(pause, self._release, began + _MAX_HOLD_SECONDS)

    async def _take_within(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                return await self._slots.acquire()
        except TimeoutError:
            return False

    def _release(self, latest: float) -> None:
        if now() < min(self._last_queued + _QUIET_SECONDS, latest):
            asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._release, latest)
        else:
            self._slots.release()
