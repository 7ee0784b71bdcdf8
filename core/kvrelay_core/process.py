"""Interpreter and system settings for a busy server process."""

import contextlib
import gc
import os
import resource
import sys


def allow_many_sockets() -> None:
    """Raise the limit on open files from the usual 1,024. Each instance or client takes one."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def let_threads_finish() -> None:
    """On a single core, keep a thread that wakes from preempting the one that woke it.

    gRPC hands each frame through three threads. If each preempts at once, they take turns for every
    frame, which costs over half as much again as if each handled all that had piled up.
    Threads inherit the scheduling policy, so call this before gRPC starts any.
    """
    if sys.platform == "linux" and len(os.sched_getaffinity(0)) == 1:
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def collect_garbage_seldom(young_objects: int = 10_000) -> None:
    """Make collections rare, since reference counting frees nearly all that a request allocates."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(young_objects)
