"""`python -m kvrelay_cli.up.tether PARENT_PID COMMAND...` runs a command that ends with its parent.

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
    if os.getppid() == int(parent):  # Otherwise it died before the request above.
        os.execv(command[0], command)


if __name__ == "__main__":
    main()
