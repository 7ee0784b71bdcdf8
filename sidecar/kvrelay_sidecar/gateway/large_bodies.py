"""Keeps the work on a large body from holding up the streams that share its event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_LARGE_BYTES = 1 << 20
_THREAD = ThreadPoolExecutor(1, "kvrelay-bodies")
"""A parser holds the interpreter's lock while it runs. With several threads, the event loop would
wait for each of them in turn, and their copies of bodies would add up."""


async def work_on(size: int, work: Callable[[], T]) -> T:
    """Do `work`, whose cost grows with a body of `size` bytes."""
    if size <= _LARGE_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_THREAD, work)
