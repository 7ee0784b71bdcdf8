"""Reads requests' bodies, within limits on their sizes and on how slowly they may arrive."""

import asyncio

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvrelay_sidecar.api.errors import ApiError

MAX_PAUSE_SECONDS = 10.0
MIN_BYTES_PER_SECOND = 16 << 10
_SMALL_BYTES = 1 << 20
_SHARE_OF_LARGE = 7 / 8
"""Bodies larger than `_SMALL_BYTES` may fill only this share of the room, so that a flood of them
does not shut out ordinary requests."""


class BodyReader:
    """Reads the bodies that come to one listener. Each takes up room until `release`.

    A body takes its room as it arrives. If its declared length counted, a few slow clients could
    take all of the room without sending anything.
    """

    def __init__(self, max_body_bytes: int, max_held_bytes: int) -> None:
        self.held_bytes = 0
        self._max_body_bytes = max_body_bytes
        self._max_held_bytes = max_held_bytes
        self._sizes: dict[int, int] = {}
        """The bytes that have been read of each request, by the request's `id`."""

    def refusal(self, size: int, held: int = 0) -> ApiError | None:
        """Why a body cannot be `size` bytes long, of which `held` have room already."""
        if size > self._max_body_bytes:
            limit = self._max_body_bytes
            return ApiError(413, f"The request body is larger than the limit of {limit} bytes.")
        others = self.held_bytes - held
        room = self._max_held_bytes * (_SHARE_OF_LARGE if size > _SMALL_BYTES else 1)
        if others and others + size > room:
            message = (
                "The bodies of the requests in progress have reached this sidecar's limit of "
                f"{self._max_held_bytes} bytes (--max-held-bytes)."
            )
            return ApiError(429, message, retry_after=1)
        return None

    async def read(self, request: web.Request) -> bytes:
        if refusal := self.refusal(size := request.content_length or 0):
            raise refusal
        if request.content.is_eof() and size and not request.content.exception():
            self._hold(request, size)
            return request.content.read_nowait()  # Most bodies arrive whole, with their headers.
        try:
            return await self._read_chunks(request)
        except TimeoutError:
            raise ApiError(
                408,
                f"The request body arrived too slowly. The limits are {MIN_BYTES_PER_SECOND} bytes "
                f"a second and pauses of {MAX_PAUSE_SECONDS:g} s.",
            ) from None
        except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
            raise ApiError(400, "The request body is cut short or badly framed.") from None

    def release(self, request: web.Request) -> None:
        self.held_bytes -= self._sizes.pop(id(request), 0)

    async def _read_chunks(self, request: web.Request) -> bytes:
        loop = asyncio.get_running_loop()
        chunks: list[bytes] = []
        size = 0
        try:
            async with asyncio.timeout(MAX_PAUSE_SECONDS) as deadline:
                while chunk := await request.content.readany():
                    if refusal := self.refusal(size + len(chunk), held=size):
                        raise refusal
                    chunks.append(chunk)
                    self._hold(request, size := size + len(chunk))
                    # Each chunk extends the deadline, to at most MAX_PAUSE_SECONDS ahead.
                    extended = (deadline.when() or 0) + len(chunk) / MIN_BYTES_PER_SECOND
                    deadline.reschedule(min(extended, loop.time() + MAX_PAUSE_SECONDS))
            if size <= _SMALL_BYTES:
                return b"".join(chunks)
            return await asyncio.to_thread(b"".join, chunks.copy())
        finally:
            chunks.clear()  # An error's traceback would keep them until the next collection.

    def _hold(self, request: web.Request, size: int) -> None:
        self.release(request)
        self._sizes[id(request)] = size
        self.held_bytes += size
