"""Waiting for whichever comes first."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

Result = TypeVar("Result")


async def first_of(*contenders: Awaitable[Result]) -> Result:
    """The outcome of the first to end. The others are cancelled, so shield any that must go on."""
    futures = [asyncio.ensure_future(contender) for contender in contenders]
    try:
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        return next(future for future in futures if future.done()).result()
    finally:
        for future in futures:
            future.cancel()
