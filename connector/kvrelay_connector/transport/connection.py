"""Frames and scattered payloads on one socket. `kv.proto` describes the conversation."""

import contextlib
import math
import select
import socket
import ssl
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from kvrelay_connector.transport.splicer import MAX_SEGMENTS, Splicer

M = TypeVar("M", bound=Message)

KV_PROTOCOL_VERSION = 1
"""The version in a KV connection's hello. Both ends must have the same one, so raising it stops
transfers with every earlier release. It is independent of the cluster's negotiated protocol."""

MAX_FRAME_BYTES = 16 << 20

_LENGTH = struct.Struct("!I")
_ALIGNMENT = 64
# How often a blocked receive wakes to note progress or silence.
_TICK = struct.pack("ll", 0, 250_000)
_DEAD_PEER_SECONDS = 60
# Below these sizes, copying a payload costs no more than passing its pages by reference.
_ZERO_COPY_BYTES = 1 << 20
_ZERO_COPY_SEGMENT_BYTES = 16 << 10
# The low-water mark: a long receive wakes once for this many bytes, and not for each packet.
_LOW_WATER = 512 << 10


class ProtocolError(OSError):
    """The peer sent something that no kvrelay would."""


def padding(length: int) -> int:
    """How many zeros follow a frame. They align KV to cache lines in the kernel's buffers too."""
    return -(_LENGTH.size + length) % _ALIGNMENT


def encode(frame: Message) -> bytes:
    body = frame.SerializeToString()
    return _LENGTH.pack(len(body)) + body + bytes(padding(len(body)))


class Connection:
    """A TCP connection that moves bytes straight between KV memory and the kernel, in few calls.

    The socket blocks in the kernel and not in Python's poll loop. Each return to Python has to win
    the GIL back from the engine's thread, which can take milliseconds.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._silence_timeout = math.inf
        self._splicer: Splicer | None = None
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Keepalive frees the thread and socket of a vanished peer. No KV block waits that long.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _DEAD_PEER_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAD_PEER_SECONDS * 1000)

    def set_silence_timeout(self, timeout: float) -> None:
        """Limit how long a receive may go without a byte. A slow one that moves is never cut."""
        self._silence_timeout = timeout
        self.socket.settimeout(None)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TICK)

    def send(self, frame: Message, payload: Sequence[memoryview] = ()) -> None:
        self.send_bytes([memoryview(encode(frame)), *payload])

    def send_bytes(self, segments: list[memoryview]) -> None:
        while segments:
            segments = _after(segments, self._send_some(segments))

    def send_zero_copy(self, frame: Message, payload: Sequence[memoryview]) -> None:
        """Send a payload by reference, if it is large enough for that to pay.

        The kernel may read the payload at any time until the peer has all of it, even after this
        call has returned.
        """
        size = sum(map(len, payload))
        worthwhile = size >= max(_ZERO_COPY_BYTES, _ZERO_COPY_SEGMENT_BYTES * len(payload))
        if worthwhile and not self._splicer and self.socket.gettimeout() is None:
            with contextlib.suppress(OSError):
                self._splicer = Splicer()
        if worthwhile and self._splicer:
            self.socket.sendall(encode(frame), socket.MSG_MORE | socket.MSG_NOSIGNAL)
            self._splicer.send(self.socket.fileno(), payload)
        else:
            self.send(frame, payload)

    def receive(self, kind: type[M], limit: int = MAX_FRAME_BYTES) -> M:
        (length,) = _LENGTH.unpack(self._receive_bytes(_LENGTH.size))
        if length > limit:
            raise ProtocolError(f"a frame of {length} bytes is over the limit of {limit}")
        try:
            return kind.FromString(self._receive_bytes(length + padding(length))[:length])
        except DecodeError as error:
            raise ProtocolError("a frame is not valid") from error

    def receive_into(
        self, segments: list[memoryview], on_progress: Callable[[], None] = lambda: None
    ) -> None:
        # The last bytes are fewer than the low-water mark, so they are received without it.
        if (bulk := sum(map(len, segments)) - _LOW_WATER) > 2 * _LOW_WATER:
            self._set_low_water(_LOW_WATER)
            self._fill(_before(segments, bulk), on_progress)
            self._set_low_water(1)
            segments = _after(segments, bulk)
        self._fill(segments, on_progress)

    def is_readable(self) -> bool:
        """Whether the peer has sent something that is yet to be received, or has hung up."""
        return self._has_event(select.POLLIN)

    def has_ended(self) -> bool:
        """Whether the peer has hung up, or the kernel has given up on it."""
        return self._has_event(select.POLLRDHUP)

    def interrupt(self) -> None:
        """Make blocked calls fail, from any thread."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()
        if splicer := self._splicer:
            self._splicer = None
            splicer.close()

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _has_event(self, event: int) -> bool:
        poll = select.poll()
        poll.register(self.socket, event)
        return bool(poll.poll(0))

    def _set_low_water(self, size: int) -> None:
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)

    def _fill(self, segments: list[memoryview], on_progress: Callable[[], None]) -> None:
        heard = time.monotonic()
        while segments:
            try:
                size = self._receive_some(segments)
            except BlockingIOError:
                if time.monotonic() - heard > self._silence_timeout:
                    raise TimeoutError(f"silent for {self._silence_timeout:g} s") from None
                continue
            if not size:
                raise ConnectionResetError("closed by the peer")
            heard = time.monotonic()
            on_progress()
            segments = _after(segments, size)

    def _receive_bytes(self, size: int) -> bytes:
        buffer = bytearray(size)
        self.receive_into([memoryview(buffer)])
        return bytes(buffer)

    def _send_some(self, segments: list[memoryview]) -> int:
        return self.socket.sendmsg(segments[:MAX_SEGMENTS], (), socket.MSG_NOSIGNAL)

    def _receive_some(self, segments: list[memoryview]) -> int:
        return self.socket.recvmsg_into(segments[:MAX_SEGMENTS], 0, socket.MSG_WAITALL)[0]


class TlsConnection(Connection):
    """A connection under TLS. Encryption has to see each byte, so it cannot scatter or gather."""

    def set_silence_timeout(self, timeout: float) -> None:
        self.socket.settimeout(timeout)

    def send_zero_copy(self, frame: Message, payload: Sequence[memoryview]) -> None:
        self.send(frame, payload)

    def is_readable(self) -> bool:
        assert isinstance(self.socket, ssl.SSLSocket)
        return bool(self.socket.pending()) or super().is_readable()

    def _set_low_water(self, size: int) -> None:
        """Do nothing: the TLS library reads ahead, so the kernel cannot know what is to come."""

    def _send_some(self, segments: list[memoryview]) -> int:
        for segment in segments:
            self.socket.sendall(segment)
        return sum(map(len, segments))

    def _receive_some(self, segments: list[memoryview]) -> int:
        return self.socket.recv_into(segments[0])


def wrap(sock: socket.socket) -> Connection:
    return TlsConnection(sock) if isinstance(sock, ssl.SSLSocket) else Connection(sock)


def _before(segments: list[memoryview], size: int) -> list[memoryview]:
    """The first `size` bytes of `segments`."""
    for index, segment in enumerate(segments):
        if size <= len(segment):
            return [*segments[:index], segment[:size]]
        size -= len(segment)
    return segments


def _after(segments: list[memoryview], size: int) -> list[memoryview]:
    """What is left of `segments` past their first `size` bytes."""
    for index, segment in enumerate(segments):
        if size < len(segment):
            return [segment[size:], *segments[index + 1 :]]
        size -= len(segment)
    return []
