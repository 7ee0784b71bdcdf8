"""An HTTP call to an engine and its reply, the same whether the engine is ours or a peer's."""

import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Literal

import aiohttp
from multidict import CIMultiDict
from yarl import URL

Leg = Literal["prefill", "decode"]

DP_RANK = "x-data-parallel-rank"

# vLLM closes a connection that has been idle for 5 s.
_KEEP_ALIVE_SECONDS = 2.0
_CONNECT_SECONDS = 5.0
_NOT_FORWARDED = frozenset(
    {
        *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"),
        *("accept-encoding", "content-encoding", "content-length", "date", "expect", "host"),
        *("authorization", "proxy-authorization", "server", "x-api-key", DP_RANK),
    }
)


class InstanceLost(Exception):
    """An instance cannot answer, through no fault of the request. Never quotes the prompt."""


def end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    """The headers that mean something beyond this hop. Credentials and our own do not."""
    return CIMultiDict(
        (name, value)
        for name, value in headers.items()
        if name.lower() not in _NOT_FORWARDED
        and not name.lower().startswith("x-kvrelay-")
        and value.isascii()
    )


@dataclass(frozen=True, slots=True)
class Call:
    method: str
    target: str
    """The path and the query, already percent-encoded."""
    headers: CIMultiDict[str] = field(default_factory=CIMultiDict)
    body: bytes = b""
    leg: Leg | None = None
    """None for a call that generates nothing."""
    transfer_id: str = ""
    dp_rank: int | None = None
    """Which of an engine's data-parallel ranks it is for, if there are several."""


@dataclass(frozen=True, slots=True)
class Answer:
    """A whole response."""

    status: int
    headers: CIMultiDict[str]
    body: bytes


class Reply:
    """A response whose body is still arriving."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self.status = response.status
        self.raw_headers = response.headers
        self.headers = end_to_end(response.headers)
        self.is_stream = response.status == 200 and response.content_type == "text/event-stream"
        self.parses_reasoning = False
        """Whether the engine is known to split reasoning from content."""

    async def read(self) -> bytes:
        """The bytes that have arrived, or none at the end."""
        with _connection_errors():
            return await self._response.content.readany()

    async def whole(self) -> Answer:
        with _connection_errors():
            return Answer(self.status, self.headers, await self._response.read())


class Connections:
    """Kept-alive connections, without a limit: a leg that queued for one could deadlock."""

    def __init__(self, *, unix_path: str = "", tls: ssl.SSLContext | None = None) -> None:
        def session(*, reuse: bool) -> aiohttp.ClientSession:
            keep_alive = _KEEP_ALIVE_SECONDS if reuse else None
            connector: aiohttp.BaseConnector
            if unix_path:
                connector = aiohttp.UnixConnector(
                    unix_path, limit=0, force_close=not reuse, keepalive_timeout=keep_alive
                )
            else:
                connector = aiohttp.TCPConnector(
                    limit=0, force_close=not reuse, keepalive_timeout=keep_alive, ssl=tls or True
                )
            return aiohttp.ClientSession(
                connector=connector,
                timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=("Accept-Encoding", "Content-Type", "User-Agent"),
                auto_decompress=False,
            )

        self._pooled = session(reuse=True)
        self._fresh = session(reuse=False)

    @asynccontextmanager
    async def open(
        self, base_url: str, call: Call, headers: Mapping[str, str]
    ) -> AsyncIterator[Reply]:
        """Make the call, with these headers on top. Leaving early aborts it in the engine."""
        all_headers = call.headers.copy()
        all_headers.update(headers)
        if call.dp_rank is not None:
            all_headers[DP_RANK] = str(call.dp_rank)

        async def send(session: aiohttp.ClientSession) -> aiohttp.ClientResponse:
            return await session.request(
                call.method,
                URL(base_url + call.target, encoded=True),
                headers=all_headers,
                data=memoryview(call.body) if call.body else None,
                allow_redirects=False,
            )

        with _connection_errors():
            try:
                response = await send(self._pooled)
            except (aiohttp.ClientConnectorError, TimeoutError):
                raise
            except aiohttp.ClientConnectionError:
                # The server may have closed an idle connection just as we reused it.
                response = await send(self._fresh)
        try:
            yield Reply(response)
        finally:
            response.close()

    async def close(self) -> None:
        await self._pooled.close()
        await self._fresh.close()


@contextmanager
def _connection_errors() -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientConnectorError as error:
        raise InstanceLost(f"cannot connect: {error.os_error}") from error
    except (aiohttp.ClientError, OSError) as error:
        raise InstanceLost(f"the connection broke ({type(error).__name__})") from error
