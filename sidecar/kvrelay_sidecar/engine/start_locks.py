"""Makes engines that share a GPU load one at a time.

vLLM sizes its KV cache by how much of the GPU's free memory disappears while it loads. So two
engines that load together each count the other's memory, and end with a tiny cache or none.
"""

import asyncio
import fcntl
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from kvrelay_core.errors import SetupError
from kvrelay_sidecar.engine.server import Server
from kvrelay_sidecar.engine.supervisor import EngineExit

_POLL_SECONDS = 0.1


class StartLocks:
    """Holds a lock on each `--start-lock` file, if there are any, while the engine loads.

    The kernel releases the locks of a sidecar that dies.
    """

    def __init__(self, paths: Sequence[Path], server: Server) -> None:
        # Every sidecar takes its locks in the same order, so that no two wait for each other.
        self._paths = sorted({path.resolve() for path in paths})
        self._server = server
        self._held = ExitStack()

    async def wait_to_start(self) -> None:
        with ExitStack() as taken:
            for path in self._paths:
                try:
                    await self._lock(taken.enter_context(path.open("ab")))
                except OSError as error:
                    raise SetupError(f"--start-lock {path}: {error.strerror}") from error
            self._held = taken.pop_all()

    async def wait_for_stop(self) -> EngineExit:
        """Release the locks once every rank has sized its cache, and then wait for ever."""
        with self._held:
            while self._paths and not all(i.engine for i in self._server.instances.values()):
                await asyncio.sleep(_POLL_SECONDS)
        never: asyncio.Future[EngineExit] = asyncio.Future()
        return await never

    async def stopped(self, ending: EngineExit) -> None:
        self._held.close()

    async def _lock(self, file: IO[bytes]) -> None:
        while True:
            try:
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._server.waiting("waiting for another engine on its GPU to load")
                await asyncio.sleep(_POLL_SECONDS)
