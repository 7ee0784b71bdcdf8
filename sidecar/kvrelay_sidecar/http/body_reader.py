"""Reads a request's body, within limits on its size and on how slowly it may arrive."""

import asyncio

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvrelay_sidecar.api.errors import ApiError

MAX_PAUSE_SECONDS = 10.0
MIN_BYTES_PER_SECOND = 16 << 10


async def read_body(request: web.Request, limit: int) -> bytes:
    if (request.content_length or 0) > limit:
        raise _too_large(limit)
    if request.content.is_eof() and request.content_length and not request.content.exception():
        return request.content.read_nowait()  # Most bodies arrive whole, with their headers.
    loop = asyncio.get_running_loop()
    chunks: list[bytes] = []
    size = 0
    try:
        async with asyncio.timeout(MAX_PAUSE_SECONDS) as deadline:
            while chunk := await request.content.readany():
                chunks.append(chunk)
                size += len(chunk)
                if size > limit:
                    raise _too_large(limit)
                # Each chunk extends the deadline, to at most MAX_PAUSE_SECONDS ahead.
                extended = (deadline.when() or 0) + len(chunk) / MIN_BYTES_PER_SECOND
                deadline.reschedule(min(extended, loop.time() + MAX_PAUSE_SECONDS))
    except TimeoutError:
        raise ApiError(
            408,
            f"The request body arrived too slowly. The limits are {MIN_BYTES_PER_SECOND} bytes "
            f"a second and pauses of {MAX_PAUSE_SECONDS:g} s.",
        ) from None
    except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
        raise ApiError(400, "The request body is cut short or badly framed.") from None
    return b"".join(chunks)


def _too_large(limit: int) -> ApiError:
    return ApiError(413, f"The request body is larger than the limit of {limit} bytes.")
