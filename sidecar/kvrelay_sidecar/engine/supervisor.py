"""Keeps an engine running."""

import asyncio
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NoReturn

from kvrelay_core.errors import SetupError
from kvrelay_sidecar.engine.command import Launch
from kvrelay_sidecar.engine.process import EngineProcess
from kvrelay_sidecar.engine.server import Server
from kvrelay_sidecar.metrics import Metrics

log = logging.getLogger(__name__)

ENGINE_SOCKET = "engine.sock"
_FIRST_DELAY = 0.5
_MAX_DELAY = 30.0
_STABLE_SECONDS = 120.0


async def supervise(
    launch: Launch, private_dir: Path, log_path: Path | None, server: Server, metrics: Metrics
) -> NoReturn:
    """Restart the engine whenever it ends. One that never worked will not work the next time."""
    delay = _FIRST_DELAY
    with _engine_log(log_path) as engine_log:
        while True:
            (private_dir / ENGINE_SOCKET).unlink(missing_ok=True)
            started = time.monotonic()
            process = EngineProcess(launch, engine_log, private_dir)
            try:
                log.info("started the engine, pid %d", process.pid)
                server.started(process.pid)
                ending = await process.wait()
                server.exited(ending)
            finally:
                await process.stop()
            if not server.has_been_ready:
                raise SetupError(
                    f"the engine {ending} before it was ready. Its log ends:\n{process.log_tail()}"
                )
            if time.monotonic() - started > _STABLE_SECONDS:
                delay = _FIRST_DELAY
            log.error("the engine %s: restarting it in %g s", ending, delay)
            await asyncio.sleep(delay)
            metrics.engine_restarts.inc()
            delay = min(delay * 2, _MAX_DELAY)


@contextmanager
def _engine_log(path: Path | None) -> Iterator[IO[bytes]]:
    if path is None:
        yield sys.stderr.buffer
        return
    try:
        file = path.open("ab", buffering=0)
    except OSError as error:
        raise SetupError(f"cannot write the engine's log to {path}: {error.strerror}") from error
    with file:
        yield file
