"""The HTTP/1.1 client that carries legs to engines and to other sidecars.

Each request makes three calls, so a general client's sessions, cookies, redirects and URL objects
would be the largest part of its cost. This one only keeps connections alive, and hands their bytes
to llhttp. `benchmarks/gateway.py` compares it with aiohttp's.
"""

import asyncio
import errno
import ssl
from base64 import b64encode
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Self, cast

import httptools
from multidict import CIMultiDict
from yarl import URL

from kvrelay_sidecar.api.calls import (
    DP_RANK,
    Answer,
    Call,
    InstanceLost,
    Unavailable,
    Unreachable,
    end_to_end,
)
from kvrelay_sidecar.http.dead_peers import DeadPeerDetector, GivesUp

_SWEEP_SECONDS = 1.5
"""An idle connection is closed after one or two of these, before vLLM would close it at 5 s."""
_CONNECT_SECONDS = 5.0
_NO_ROUTE = (errno.EHOSTUNREACH, errno.ENETUNREACH)
_MAX_UNREAD_BYTES = 256 << 10


class Reply:
    """A response whose body is still arriving. Leaving its `with` block early aborts the call."""

    def __init__(self, connection: "_Connection") -> None:
        self._connection = connection
        self.status = connection.status
        self.raw_headers = connection.headers
        self.headers = end_to_end(connection.headers)
        content_type = self.headers.get("content-type", "")
        self.is_stream = self.status == 200 and content_type.startswith("text/event-stream")
        self.parses_reasoning = False
        """Whether the engine is known to split reasoning from content."""
        self.on_exit: Callable[[BaseException | None], None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._connection.release()
        if self.on_exit:
            self.on_exit(error)

    async def read(self) -> bytes:
        """Wait for more of the body, and return all that has arrived, or b"" at its end."""
        return await self._connection.read()

    async def whole(self) -> Answer:
        chunks = []
        while chunk := await self._connection.read():
            chunks.append(chunk)
        return Answer(self.status, self.headers, b"".join(chunks))


class Connections:
    """Sends calls over kept-alive connections.

    Their number has no limit, because a leg that queued for a connection could deadlock with the
    other leg of its request.
    """

    def __init__(self, *, unix_path: str = "", tls: ssl.SSLContext | None = None) -> None:
        self._unix_path = unix_path
        self._tls = tls
        self._idle = IdleConnections()

    async def send(
        self, base_url: str, call: Call, headers: Mapping[str, str], gives_up: GivesUp | None = None
    ) -> Reply:
        """Send the call with `headers` added, and wait for the response's status and headers.

        Until the response ends, `gives_up` is consulted whenever the server's host has stopped
        acknowledging packets.
        """
        server = _Server.at(base_url)
        head = server.head(call, headers)
        if connection := self._idle.take(server):
            try:
                return await connection.request(head, call.body, gives_up)
            except InstanceLost as lost:
                if connection.status or isinstance(lost, Unreachable):
                    raise
                # The server may have closed an idle connection just as we reused it.
                try:
                    connection = await self._connect(server)
                except Unavailable:
                    raise lost from None  # It has died, and perhaps of this call.
        else:
            connection = await self._connect(server)
        return await connection.request(head, call.body, gives_up)

    async def close(self) -> None:
        self._idle.close()

    async def _connect(self, server: "_Server") -> "_Connection":
        loop, url = asyncio.get_running_loop(), server.url
        connection = _Connection(server, self._idle)
        tls = (self._tls or True) if url.scheme == "https" else None
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                if self._unix_path:
                    await loop.create_unix_connection(lambda: connection, self._unix_path)
                else:
                    host, port = url.raw_host or "", url.port or 0
                    await loop.create_connection(lambda: connection, host, port, ssl=tls)
        except (OSError, UnicodeError) as error:
            unanswered = isinstance(error, TimeoutError) or (
                isinstance(error, OSError) and error.errno in _NO_ROUTE
            )
            error_type = Unreachable if unanswered else Unavailable
            raise error_type(f"cannot connect: {str(error) or 'timed out'}") from error
        return connection


@dataclass(frozen=True, slots=True, eq=False)
class _Server:
    """A parsed base URL. Instances are cached, so that they can be compared by identity."""

    url: URL
    path: str
    headers: Mapping[str, str]

    @staticmethod
    @lru_cache(maxsize=4096)
    def at(base_url: str) -> "_Server":
        try:
            url = URL(base_url)
        except ValueError as error:
            raise Unavailable(f"its address is not a URL: {error}") from error
        headers = {"host": url.host_port_subcomponent or ""}
        if url.user:
            login = b64encode(f"{url.user}:{url.password or ''}".encode()).decode()
            headers["authorization"] = f"Basic {login}"
        return _Server(url, url.raw_path.rstrip("/"), headers)

    def head(self, call: Call, more: Mapping[str, str]) -> bytes:
        headers = call.headers.copy()
        headers.update(self.headers)
        headers.update(more)
        if call.dp_rank is not None:
            headers[DP_RANK] = str(call.dp_rank)
        if call.body or call.method == "POST":
            headers["content-length"] = str(len(call.body))
        lines = "\r\n".join(map(": ".join, headers.items()))
        head = f"{call.method} {self.path}{call.target} HTTP/1.1\r\n{lines}\r\n\r\n"
        if not head.count("\r") == head.count("\n") == len(headers) + 2:
            raise ValueError("a line break in a header or a path")
        return head.encode(errors="surrogateescape")


class IdleConnections:
    """The connections that wait to be reused, by server.

    They are kept in two generations, so that one timer can expire them all. Each sweep closes the
    old generation, and the recent one becomes old.
    """

    def __init__(self) -> None:
        self._recent: dict[_Server, list[_Connection]] = {}
        self._old: dict[_Server, list[_Connection]] = {}
        self._sweep: asyncio.TimerHandle | None = None
        self._closed = False

    def take(self, server: _Server) -> "_Connection | None":
        while idle := self._recent.get(server) or self._old.get(server):
            if (connection := idle.pop()).is_open:
                return connection
        return None

    def put(self, server: _Server, connection: "_Connection") -> None:
        self._recent.setdefault(server, []).append(connection)
        if self._closed:
            self.close()
        elif self._sweep is None:
            self._sweep = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep_old)

    def close(self) -> None:
        self._closed = True
        if self._sweep:
            self._sweep.cancel()
        self._sweep_old()
        self._sweep_old()

    def _sweep_old(self) -> None:
        for idle in self._old.values():
            for connection in idle:
                connection.abort()
        self._old, self._recent, self._sweep = self._recent, {}, None
        if self._old and not self._closed:
            self._sweep = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep_old)


class _Connection(asyncio.Protocol):
    """A connection that carries one call at a time. The parser calls the `on_*` methods."""

    def __init__(self, server: _Server, idle: IdleConnections) -> None:
        self.status = 0
        """The current response's status, or 0 until its headers have arrived."""
        self.headers = CIMultiDict[str]()
        self._server = server
        self._idle = idle
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append
        """A stream has an HTTP chunk per event. With a built-in here, none runs Python code."""
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._unread_bytes = 0
        self._complete = True
        """Whether the current response has ended. It is also true between calls."""
        self._reusable = False
        self._broken = ""
        """Why the connection was closed, or "" while it is open."""
        self._error_type = InstanceLost
        self._waiter: asyncio.Future[None] | None = None
        self._detector: DeadPeerDetector | None = None

    @property
    def is_open(self) -> bool:
        return not self._broken

    async def request(self, head: bytes, body: bytes, gives_up: GivesUp | None) -> Reply:
        self.status, self.headers, self._complete = 0, CIMultiDict(), False
        if gives_up and self.is_open:
            self._detector = DeadPeerDetector(self._transport, gives_up, self._give_up)
        try:
            if not self._transport.is_closing():
                self._transport.writelines((head, body))
            while not self.status:
                await self._wait()
        except BaseException:
            self.abort()
            raise
        return Reply(self)

    async def read(self) -> bytes:
        while not (self._chunks or self._complete):
            await self._wait()
        return self._take_unread()

    def release(self) -> None:
        """End the call: keep the connection for another if that is safe, or else close it."""
        self._stop_detector()
        # If the server answered early, it would read the rest of our body as a new request.
        if self._complete and self._reusable and self.is_open and not self._is_sending():
            self._take_unread()
            self._idle.put(self._server, self)
        else:
            self.abort()

    def abort(self, cause: str = "aborted") -> None:
        if self.is_open:
            self._broken = cause
            self._stop_detector()
            self._parser = None  # This breaks the reference cycle with the parser.
            self._transport.abort()
            self._wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        framed = "content-length" in self.headers or "transfer-encoding" in self.headers
        self._complete |= bool(self.status) and self.is_open and not (framed or error)
        self.abort(type(error).__name__ if error else "closed by the server")

    def data_received(self, data: bytes) -> None:
        if self._complete or self._parser is None:
            self.abort("an answer to nothing")
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.abort("not HTTP")
            return
        if self._chunks:
            self._unread_bytes += len(data)
            if self._unread_bytes > _MAX_UNREAD_BYTES:
                self._transport.pause_reading()
        self._wake()

    def on_message_begin(self) -> None:
        if self._complete:
            raise httptools.HttpParserError("a second answer")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.add(name.decode("latin-1"), value.decode("latin-1"))

    def on_headers_complete(self) -> None:
        assert self._parser
        if (status := self._parser.get_status_code()) < 200:
            self.headers.clear()
        else:
            self.status, self._reusable = status, self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self._complete = bool(self.status)

    def _give_up(self, silence: float) -> None:
        self._error_type = Unreachable
        self.abort(f"its host was silent for {silence:.0f} s")

    def _stop_detector(self) -> None:
        if self._detector:
            self._detector.stop()
            self._detector = None

    def _is_sending(self) -> bool:
        return self._transport.get_write_buffer_size() > 0

    def _take_unread(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        if self._unread_bytes > _MAX_UNREAD_BYTES and self.is_open:
            self._transport.resume_reading()
        self._unread_bytes = 0
        return data

    def _wait(self) -> asyncio.Future[None]:
        if self._broken:
            raise self._error_type(f"the connection broke ({self._broken})")
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
