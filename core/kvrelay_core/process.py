"""What a busy server must ask of the interpreter and the system."""

import contextlib
import gc
import os
import resource
import sys


def allow_many_sockets() -> None:
    """The usual soft limit is 1,024, and each instance or client takes one."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def let_threads_finish() -> None:
    """On a single core, keep a thread that wakes from cutting in on the one that woke it.

    gRPC hands each frame through three threads. If each cuts in at once, they take turns for every
    frame, which costs over half as much again as if each handled all that had piled up.
    Threads inherit this, so it must come before gRPC starts any.
    """
    if sys.platform == "linux" and len(os.sched_getaffinity(0)) == 1:
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def collect_garbage_seldom(young_objects: int = 10_000) -> None:
    """Nearly all that a request allocates is freed by its count, so a collection finds nothing."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(young_objects)
