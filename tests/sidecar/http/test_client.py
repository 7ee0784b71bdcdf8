"""The client that carries legs, against servers that answer in every legal way, and others."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest
from multidict import CIMultiDict

from kvrelay_sidecar.api.calls import Call, InstanceLost
from kvrelay_sidecar.http import client
from kvrelay_sidecar.http.client import Connections
from tests.sidecar.rig import until

OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b"Content-Length: 2\r\n\r\nok"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n"


class Server:
    """Gives each connection's requests these answers, a few bytes at a time, then hangs up."""

    def __init__(self, answers, piece):
        self.heads = []
        self.opened = self.closed = 0
        self.client = Connections()
        self._answers = answers
        self._piece = piece

    async def serve(self, reader, writer):
        self.opened += 1
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            for answer in self._answers:
                self.heads.append(await reader.readuntil(b"\r\n\r\n"))
                for start in range(0, len(answer), self._piece):
                    writer.write(answer[start : start + self._piece])
                    await asyncio.sleep(0)
        writer.close()
        self.closed += 1

    async def ask(self, call=None, url=None):
        with await self.client.send(url or self.url, call or Call("POST", "/"), {}) as reply:
            return (await reply.whole()).body


@asynccontextmanager
async def serving(*answers, piece=7):
    server = Server(answers, piece)
    async with await asyncio.start_server(server.serve, "127.0.0.1", 0) as listener:
        server.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield server
        await server.client.close()
        await until(lambda: server.closed == server.opened)


@pytest.mark.parametrize(
    "answers, opened",
    [
        ([SIZED] * 2, 1),
        ([CHUNKED + b"0\r\n\r\n"] * 2, 1),
        ([b"HTTP/1.1 100 Continue\r\n\r\n" + SIZED] * 2, 1),
        ([SIZED.replace(OK, OK + b"Connection: close\r\n")] * 2, 2),
        ([OK + b"\r\nok"], 2),
        pytest.param([SIZED, b""], 2, id="closed just as it is reused"),
    ],
)
async def test_a_connection_is_used_again_if_it_can_be(answers, opened):
    async with serving(*answers) as server:
        assert [await server.ask(), await server.ask()] == [b"ok", b"ok"]
    assert server.opened == opened


@pytest.mark.parametrize("answer", [SIZED[:-1], CHUNKED, CHUNKED + b"zz\r\n"])
async def test_an_answer_that_is_cut_short_is_an_error_and_is_not_asked_for_again(answer):
    async with serving(SIZED, answer) as server:
        await server.ask()
        with pytest.raises(InstanceLost, match="connection broke"):
            await server.ask()
    assert len(server.heads) == 2


async def test_a_second_answer_is_no_part_of_the_first_or_of_the_next():
    async with serving(SIZED + SIZED.replace(b"ok", b"no"), SIZED, piece=1000) as server:
        assert [await server.ask(), await server.ask()] == [b"ok", b"ok"]
    assert server.opened == 2


async def test_what_is_not_http_or_not_there_is_a_lost_instance():
    async with serving(b"SSH-2.0\r\n") as server:
        with pytest.raises(InstanceLost, match="not HTTP"):
            await server.ask()
    with pytest.raises(InstanceLost, match="cannot connect"):
        await server.ask()
    with pytest.raises(InstanceLost, match="not a URL"):
        await server.ask(url="http://127.0.0.1:port")


async def test_an_idle_connection_is_closed_before_vllm_would(monkeypatch):
    assert 2 * client._SWEEP_SECONDS < 5
    monkeypatch.setattr(client, "_SWEEP_SECONDS", 0.01)
    async with serving(SIZED, SIZED) as server:
        await server.ask()
        await until(lambda: server.closed)


async def test_a_base_urls_path_and_login_are_sent_and_a_line_break_never():
    async with serving(SIZED, SIZED) as server:
        await server.ask(Call("GET", "/a?b=%20"), server.url.replace("//", "//me:pw@") + "/v")
        with pytest.raises(ValueError, match="line break"):
            await server.ask(Call("GET", "/", CIMultiDict(a="1\r\nb: 2")))
    (head,) = server.heads
    assert head.startswith(b"GET /v/a?b=%20 HTTP/1.1\r\n")
    assert b"\r\nauthorization: Basic bWU6cHc=\r\n" in head
