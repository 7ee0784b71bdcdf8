"""Load for the gateway benchmark. Each client sends a request as soon as its last one has ended."""

import asyncio
import itertools
import json
import time
from dataclasses import dataclass, field

import aiohttp
import uvloop
from multidict import CIMultiDict
from yarl import URL

from kvrelay_sidecar.api.calls import Call
from kvrelay_sidecar.http.client import Connections

PROMPT_TOKENS = 512
_LAST_CHUNK = b"\r\n0\r\n\r\n"
_serials = itertools.count(1_000_000)


@dataclass
class Tally:
    latencies: list = field(default_factory=list)
    seconds: float = 0.0
    paired: int = 0
    events: int = 0

    @property
    def requests(self):
        return len(self.latencies)


class Client(asyncio.Protocol):
    """Speaks just enough HTTP to cost next to nothing beside the servers that it measures."""

    def __init__(self, fields, deadline, tally):
        self.done = asyncio.get_running_loop().create_future()
        self._deadline = deadline
        self._tally = tally
        # The first token is a serial number, so that no prompt is in any cache.
        prompt = ["SERIAL", *range(1000, 999 + PROMPT_TOKENS)]
        body = json.dumps({"model": "instant", "prompt": prompt, **fields}, separators=(",", ":"))
        body = body.replace('"SERIAL"', "%d").encode()
        head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n"
        head += b"content-type: application/json\r\ncontent-length: %d\r\n\r\n"
        self._request = head % len(body % next(_serials)) + body

    def connection_made(self, transport):
        self._transport = transport
        self._send()

    def connection_lost(self, error):
        if not self.done.done():
            self.done.set_exception(error or ConnectionError("the server hung up"))

    def data_received(self, data):
        if self._head is not None:
            self._head += data
            head, whole, data = self._head.partition(b"\r\n\r\n")
            if not whole:
                return
            self._begin(head.lower())
        if self._unread is None:
            # Only an event ends in two line feeds, and a read may end between them.
            self._tally.events += (self._tail[-1:] + data).count(b"\n\n")
            self._tail = (self._tail + data[-len(_LAST_CHUNK) :])[-len(_LAST_CHUNK) :]
        else:
            self._unread -= len(data)
        if self._unread == 0 or self._tail == _LAST_CHUNK:
            self._end()

    def _send(self):
        self._head, self._tail = b"", b""
        self._sent = time.perf_counter()
        self._transport.write(self._request % next(_serials))

    def _begin(self, head):
        assert head.startswith(b"http/1.1 200"), self._head
        self._head = None
        self._tally.paired += b"x-kvrelay-mode: disaggregated" in head
        _, sized, rest = head.partition(b"content-length: ")
        self._unread = int(rest.split()[0]) if sized else None

    def _end(self):
        now = time.perf_counter()
        self._tally.latencies.append(now - self._sent)
        if now >= self._deadline:
            self.done.set_result(None)
            self._transport.close()
        else:
            self._send()


def load(url, clients, seconds, **fields):
    """Keep `clients` requests with these fields in flight for `seconds`, and see them all end."""

    async def drive():
        loop, address = asyncio.get_running_loop(), URL(url)
        tally, start = Tally(), time.perf_counter()
        connections = [Client(fields, start + seconds, tally) for _ in range(clients)]
        for client in connections:
            await loop.create_connection(lambda c=client: c, address.host, address.port)
        await asyncio.wait_for(
            asyncio.gather(*(client.done for client in connections)), seconds + 30
        )
        tally.seconds = time.perf_counter() - start
        return tally

    return uvloop.run(drive())


def calls_per_core(url, clients, seconds):
    """Calls per CPU second of this process: with the sidecar's HTTP client, and with aiohttp's.

    Both send the same request to the engine at `url`, and read its whole answer.
    """
    path, headers = "/v1/completions", CIMultiDict({"content-type": "application/json"})
    prompt = [*range(1000, 1000 + PROMPT_TOKENS)]
    body = json.dumps({"model": "instant", "prompt": prompt, "max_tokens": 1}).encode()

    async def rate(call):
        async def repeat():
            count = 0
            while time.perf_counter() < deadline:
                status, answer = await call()
                assert status == 200 and answer
                count += 1
            return count

        await asyncio.gather(*(call() for _ in range(clients)))  # This opens the connections.
        deadline, cpu = time.perf_counter() + seconds, time.process_time()
        counts = await asyncio.gather(*(repeat() for _ in range(clients)))
        return sum(counts) / (time.process_time() - cpu)

    async def compare():
        connections, parsed_url = Connections(), URL(url + path)
        # Like the sidecar's client, this session has no connection limit, cookies or timeout.
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )

        async def ours():
            with await connections.send(url, Call("POST", path, headers, body), {}) as reply:
                return reply.status, (await reply.whole()).body

        async def theirs():
            async with session.post(parsed_url, data=body, headers=headers) as response:
                return response.status, await response.read()

        try:
            async with asyncio.timeout(2 * seconds + 30):
                return await rate(ours), await rate(theirs)
        finally:
            await connections.close()
            await session.close()

    return uvloop.run(compare())
