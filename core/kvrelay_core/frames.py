"""Several messages in one gRPC frame.

Sending or receiving a frame costs far more than handling a small message does, so a stream's
envelope has a field `repeated bytes batch` that carries any number of its own kind.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, NoReturn, TypeVar

from google.protobuf.message import DecodeError, Message

Envelope = TypeVar("Envelope", bound=Message)

BATCH_BYTES = 32 << 10
"""A batch takes no further message that would make it larger than this. The limit bounds memory:
gRPC copies each frame, and each of a thousand slow readers may have one in flight."""
_MOST_MESSAGES = BATCH_BYTES // 2  # Each message takes at least a tag and a length byte.


def unpack(frame: Envelope) -> Sequence[Envelope]:
    """The messages in a frame, in order. A frame that is not a batch is itself one message."""
    batch = frame.batch  # type: ignore[attr-defined]
    if len(batch) > _MOST_MESSAGES:
        raise DecodeError(f"a batch may have {_MOST_MESSAGES} messages, not {len(batch)}")
    return [*map(frame.FromString, batch[:])] if batch else (frame,)


class Outbox(Generic[Envelope]):
    """The queue of messages for one stream. Posting never waits, and the order is always kept.

    While `batching`, all that is posted in one turn of the loop or during one write shares a frame.
    A message that is not urgent waits up to `linger` seconds for one that is.
    """

    def __init__(self, envelope: type[Envelope]) -> None:
        self.batching = False
        """Whether the reader has said that it can unpack batches."""
        self.linger = 0.0
        self._envelope: Any = envelope
        self._loop = asyncio.get_running_loop()
        self._encoded: deque[bytes] = deque()
        self._due = False
        """Whether the queue is to be written at once. While it is False, messages linger."""
        self._timer: asyncio.TimerHandle | None = None
        self._idle: asyncio.Future[None] | None = None

    def __len__(self) -> int:
        return len(self._encoded)

    def post(self, message: Envelope, *, urgent: bool = True) -> None:
        self.post_encoded(message.SerializeToString(), urgent=urgent)

    def post_encoded(self, encoded: bytes, *, urgent: bool = True) -> None:
        self._encoded.append(encoded)
        if self._due:
            return
        if urgent or not self.linger:
            self._flush()
        elif self._timer is None:
            self._timer = self._loop.call_later(self.linger, self._flush)

    def clear(self) -> None:
        self._encoded.clear()

    async def write_to(self, write: Callable[[Envelope], Awaitable[None]]) -> NoReturn:
        while True:
            if not self._due:
                self._idle = self._loop.create_future()
                await self._idle
            if self._encoded:
                await write(self._next_frame())
            else:
                self._due = False

    def _flush(self) -> None:
        self._due = True
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._idle and not self._idle.done():
            self._idle.set_result(None)

    def _next_frame(self) -> Any:
        waiting = self._encoded
        if self.batching:
            batch = [waiting.popleft()]
            room = BATCH_BYTES - len(batch[0])
            while waiting and (room := room - len(waiting[0])) >= 0:
                batch.append(waiting.popleft())
            frame = self._envelope(batch=batch)
        else:
            frame = self._envelope.FromString(waiting.popleft())
        self._due = bool(waiting)
        return frame
