"""Waiting for whichever comes first."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

Result = TypeVar("Result")


async def first_of(*awaitables: Awaitable[Result]) -> Result:
    """Return the result, or raise the error, of whichever awaitable finishes first.

    The others are cancelled, so shield any that must go on.
    """
    futures = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        return next(future for future in futures if future.done()).result()
    finally:
        for future in futures:
            future.cancel()
