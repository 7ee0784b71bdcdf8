"""Runs an engine's processes so that none of them can outlive the sidecar."""

import asyncio
import os
import signal
import subprocess
from collections import deque
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import IO

from kvrelay_core.errors import SetupError
from kvrelay_sidecar.engine.command import Launch

_GUARD = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$1"; kill -s KILL 0'
"""A shell that leads the engine's process group, and reads a pipe that only the sidecar holds open.
However the sidecar dies, the read returns, and the shell kills the group. While the shell lives,
the group's id cannot be reused."""
_STOP_GRACE_SECONDS = 3.0
_TAIL_LINES = 30
_MAX_LINE_BYTES = 4096


def printable(text: str) -> str:
    """`text` with its control characters, other than line feeds, replaced by spaces."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


class EngineProcess:
    """One run of the engine's command, whose output is copied to `log`."""

    def __init__(self, launch: Launch, log: IO[bytes], private_dir: Path) -> None:
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "kvrelay-guard", private_dir],
            stdin=subprocess.PIPE,
            process_group=0,
        )
        try:
            self._server = subprocess.Popen(
                launch.argv,
                env=launch.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=self._guard.pid,
            )
        except OSError as error:
            self._kill_group()
            raise SetupError(f"cannot start {launch.argv[0]}: {error.strerror}") from error
        self.pid = self._server.pid
        self._exited = asyncio.get_running_loop().run_in_executor(None, self._server.wait)
        self._tail: deque[bytes] = deque(maxlen=_TAIL_LINES)
        self._copier = Thread(target=self._copy_log, args=(log,), daemon=True)
        self._copier.start()

    async def wait(self) -> str:
        """Wait for the API server to end, and say how it did."""
        code = await asyncio.shield(self._exited)
        return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"

    async def stop(self) -> None:
        """Give the API server a moment to free its shared memory, then end the whole group."""
        try:
            self._server.terminate()
            await asyncio.wait([self._exited], timeout=_STOP_GRACE_SECONDS)
        finally:
            self._kill_group()
        await asyncio.to_thread(self._copier.join, 1.0)

    def log_tail(self) -> str:
        return printable(b"".join(self._tail.copy()).decode(errors="replace").rstrip())

    def _kill_group(self) -> None:
        os.killpg(self._guard.pid, signal.SIGKILL)
        self._guard.communicate()

    def _copy_log(self, log: IO[bytes]) -> None:
        assert self._server.stdout
        with self._server.stdout as output:
            while line := output.readline(_MAX_LINE_BYTES):
                self._tail.append(line)
                # A full disk must not leave the engine blocked on its pipe.
                with suppress(OSError, ValueError):
                    log.write(line)
                    log.flush()
