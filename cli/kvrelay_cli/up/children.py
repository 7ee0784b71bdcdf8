"""Starting, watching and stopping the parts' processes."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from kvrelay_cli.output import printable
from kvrelay_cli.up.plan import Part
from kvrelay_core.errors import SetupError

_TAIL_BYTES = 16 << 10
_TAIL_LINES = 20
_MESSAGE_PREFIX = "kvrelay: "


class Child:
    """A part's running process, which writes its output to the part's log."""

    def __init__(self, part: Part, env: Mapping[str, str]) -> None:
        self.part = part
        # -P: a folder called vllm in the working directory must not shadow the package.
        python = (sys.executable, "-P", "-m")
        wrapper = (*python, "kvrelay_cli.up.die_with_parent", str(os.getpid()))
        try:
            if part.engine_log:
                part.engine_log.write_bytes(b"")
            with part.log.open("wb") as log:
                self._process = subprocess.Popen(
                    (*wrapper, *python, "kvrelay_cli", *part.arguments),
                    env={**env, **part.assignment.env, **part.cores.env},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    # Ctrl-C then reaches only `up`, which stops the parts in order.
                    start_new_session=True,
                )
            if part.cores.cores:  # It has yet to start a thread or a process, so all inherit this.
                os.sched_setaffinity(self._process.pid, part.cores.cores)
        except OSError as error:
            raise SetupError(f"cannot start {part.name}: {error}") from error

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def send(self, signum: signal.Signals) -> None:
        self._process.send_signal(signum)

    def kill(self) -> None:
        if self.running:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def exit_report(self) -> str:
        """Why the process ended: its own error message, or else its status and its log's end."""
        lines = tail(self.part.log)
        messages = [i for i, line in enumerate(lines) if line.startswith(_MESSAGE_PREFIX)]
        if messages:
            message = "\n".join(lines[messages[0] :]).removeprefix(_MESSAGE_PREFIX)
            return f"{self.part.name}: {message}"
        code = self._process.returncode
        end = f"got signal {-code}" if code < 0 else f"exited with status {code}"
        return "\n".join([f"{self.part.name} {end}. The end of its log:", *lines[-_TAIL_LINES:]])


def tail(log: Path) -> list[str]:
    """The last lines of `log`, safe to print. The list is empty if the file has been removed."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            text = file.read().decode(errors="replace")
    except FileNotFoundError:
        return []
    return [printable(line) for line in text.splitlines() if line.strip()]
