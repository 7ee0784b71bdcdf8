"""Starts the engine, and restarts it whenever it exits or is stuck."""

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
_MAX_PATIENCE = 16


@dataclass(frozen=True, slots=True)
class EngineExit:
    """Why one run of the engine ended."""

    how: str
    """The rest of a sentence that begins with "the engine"."""
    log_tail: str | None = None
    """The last lines logged by the process that exited, or None if a sidecar stopped the engine."""
    stuck: bool = False


class EngineObserver(Protocol):
    """Is told when the engine starts and exits, and knows whether it works."""

    @property
    def has_been_ready(self) -> bool: ...
    def started(self, pid: int) -> None: ...
    def exited(self, ending: str) -> None: ...
    async def wait_until_stuck(self, patience: float) -> str: ...


class Coordinator(Protocol):
    """Coordinates this engine's starts and stops with other sidecars.

    These are the other nodes of an engine that spans hosts, or the engines that share its GPU.
    """

    async def wait_to_start(self) -> None:
        """Wait until the engine may start."""

    async def wait_for_stop(self) -> EngineExit:
        """Wait until another sidecar requires the running engine to stop."""

    async def stopped(self, ending: EngineExit) -> None:
        """Called after each run, whether the engine exited or was stopped."""


async def supervise(
    launch: Launch,
    private_dir: Path,
    log_path: Path | None,
    observer: EngineObserver,
    metrics: Metrics,
    coordinator: Coordinator,
) -> NoReturn:
    """Run the engine, and restart it with a growing delay whenever it ends.

    An engine that exits before it has ever been ready raises SetupError, since a restart would fail
    in the same way.

    A stuck engine may only have been compiling kernels, and would start on that again. So each
    restart of a stuck engine doubles the wait before the next.
    """
    delay, patience = _FIRST_DELAY, 1
    with _engine_log(log_path) as engine_log:
        while True:
            await coordinator.wait_to_start()
            (private_dir / ENGINE_SOCKET).unlink(missing_ok=True)
            started = time.monotonic()
            ending = await _run_once(
                EngineProcess(launch, engine_log, private_dir), observer, coordinator, patience
            )
            await coordinator.stopped(ending)
            if ending.log_tail is not None and not observer.has_been_ready:
                raise SetupError(
                    f"the engine {ending.how} before it was ready. Its log ends:\n{ending.log_tail}"
                )
            if time.monotonic() - started > _STABLE_SECONDS:
                delay = _FIRST_DELAY
            patience = min(2 * patience, _MAX_PATIENCE) if ending.stuck else 1
            log.error("the engine %s: restarting it in %g s", ending.how, delay)
            await asyncio.sleep(delay)
            metrics.engine_restarts.inc()
            delay = min(delay * 2, _MAX_DELAY)


async def _run_once(
    process: EngineProcess, observer: EngineObserver, coordinator: Coordinator, patience: float
) -> EngineExit:
    async def stuck() -> EngineExit:
        return EngineExit(await observer.wait_until_stuck(patience), stuck=True)

    try:
        log.info("started the engine, pid %d", process.pid)
        observer.started(process.pid)
        ending: str | EngineExit = await first_of(
            coordinator.wait_for_stop(), process.wait(), stuck()
        )
        observer.exited(ending.how if isinstance(ending, EngineExit) else ending)
    finally:
        await process.stop()
    # The log is whole only once the process has been stopped.
    return ending if isinstance(ending, EngineExit) else EngineExit(ending, process.log_tail())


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
