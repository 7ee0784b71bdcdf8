"""Runs a command that ends when its parent does. The arguments are PARENT_PID COMMAND...

No handler can run in a parent that gets SIGKILL, so the kernel is asked to signal the child.
This is a program of its own because Python is unsafe between fork and exec once threads exist.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def main() -> None:
    _, parent, *command = sys.argv
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGINT)
    if os.getppid() == int(parent):  # Otherwise the parent died before the prctl call.
        os.execv(command[0], command)


if __name__ == "__main__":
    main()
