"""Keeps an engine running."""

import asyncio
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NoReturn, Protocol

from kvrelay_core.errors import SetupError
from kvrelay_core.races import first_of
from kvrelay_sidecar.engine.command import Launch
from kvrelay_sidecar.engine.process import EngineProcess
from kvrelay_sidecar.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

ENGINE_SOCKET = "engine.sock"
_FIRST_DELAY = 0.5
_MAX_DELAY = 30.0
_STABLE_SECONDS = 120.0


@dataclass(frozen=True, slots=True)
class Ending:
    how: str
    """The rest of a sentence that begins with "the engine"."""
    log_tail: str | None = None
    """None if no process of the engine ended by itself."""


class Watcher(Protocol):
    """Hears of each life of the engine, and knows whether any has come up."""

    @property
    def has_been_ready(self) -> bool: ...
    def started(self, pid: int) -> None: ...
    def exited(self, ending: str) -> None: ...


class Company(Protocol):
    """The other sidecars that have a say in when this one's engine runs."""

    async def assemble(self) -> None:
        """Wait until the engine may start."""

    async def broken(self) -> Ending:
        """Wait until it must stop."""

    async def disband(self, ending: Ending) -> None:
        """This life is over, for either reason."""


async def supervise(
    launch: Launch,
    private_dir: Path,
    log_path: Path | None,
    watcher: Watcher,
    metrics: Metrics,
    company: Company,
) -> NoReturn:
    """Restart the engine whenever it ends. One that never worked will not work the next time."""
    delay = _FIRST_DELAY
    with _engine_log(log_path) as engine_log:
        while True:
            await company.assemble()
            (private_dir / ENGINE_SOCKET).unlink(missing_ok=True)
            started = time.monotonic()
            ending = await _live(EngineProcess(launch, engine_log, private_dir), watcher, company)
            await company.disband(ending)
            if ending.log_tail is not None and not watcher.has_been_ready:
                raise SetupError(
                    f"the engine {ending.how} before it was ready. Its log ends:\n{ending.log_tail}"
                )
            if time.monotonic() - started > _STABLE_SECONDS:
                delay = _FIRST_DELAY
            log.error("the engine %s: restarting it in %g s", ending.how, delay)
            await asyncio.sleep(delay)
            metrics.engine_restarts.inc()
            delay = min(delay * 2, _MAX_DELAY)


async def _live(process: EngineProcess, watcher: Watcher, company: Company) -> Ending:
    try:
        log.info("started the engine, pid %d", process.pid)
        watcher.started(process.pid)
        ending: str | Ending = await first_of(company.broken(), process.wait())
        watcher.exited(ending.how if isinstance(ending, Ending) else ending)
    finally:
        await process.stop()
    # The log is whole only once the process has been stopped.
    return ending if isinstance(ending, Ending) else Ending(ending, process.log_tail())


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
