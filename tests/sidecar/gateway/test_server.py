"""HTTP as clients really send it, and the limits on it."""

import asyncio
import gzip
import json
import socket
import tracemalloc
from contextlib import asynccontextmanager, suppress

import pytest
from yarl import URL

from kvrelay_core.address import Address
from kvrelay_sidecar.http import body_reader
from tests.sidecar.rig import COMPLETIONS, OPENING, PROMPT, STREAM, until

MIB = 1 << 20
BODY = json.dumps(PROMPT).encode()


@asynccontextmanager
async def raw_request(node, *headers):
    url = URL(node.url)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    writer.write(
        "\r\n".join([f"POST {COMPLETIONS} HTTP/1.1", "hOsT: x", *headers, "", ""]).encode()
    )
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


async def test_a_chunked_body_after_100_continue_with_a_charset(rig):
    (d,) = await rig.start("d")
    content_type = "application/json; charset=UTF-8"
    headers = (
        "expect: 100-Continue",
        "TRANSFER-ENCODING: chunked",
        f"content-type: {content_type}",
    )
    async with raw_request(d, *headers) as (reader, writer):
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        writer.write(chunk(BODY[:5]) + chunk(BODY[5:]) + chunk(b""))
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
    assert (d.engine.seen[0].body, d.engine.seen[0].headers["content-type"]) == (
        PROMPT,
        content_type,
    )


async def test_ipv6_literals(rig):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    p, _ = await rig.start("p", "d", listen=Address("::1", 0), peer_listen=Address("::1", 0))
    assert p.url.startswith("http://[::1]:")
    assert (await p.post(PROMPT)).text == OPENING


async def test_an_engine_answers_what_is_not_a_json_object(rig):
    p, d = await rig.start("p", "d")
    for data in (b"", b'{"prompt": "a', b"[1]", b"\xff\xfe\xfd", gzip.compress(BODY)):
        relayed = await p.call("POST", COMPLETIONS, data=data)
        plain = await p.call("POST", COMPLETIONS, base=d.engine_url, data=data)
        assert (relayed.status, relayed.body) == (400, plain.body)
    assert not rig.control.got("pair")
    assert (await p.post(PROMPT)).text == OPENING


async def test_a_compressed_body_is_never_inflated(rig):
    (d,) = await rig.start("d")
    headers = {"Content-Encoding": "gzip"}
    result = await d.call("POST", COMPLETIONS, data=gzip.compress(BODY), headers=headers)
    assert result.status == 400


@pytest.mark.slow
async def test_a_20_mib_body_goes_through(rig):
    p, d, gateway = await rig.start("p", "d", "gateway")
    d.engine.fail("hang")
    data = json.dumps(PROMPT | {"user": "[x]" * (7 * MIB)}).encode()
    answer = asyncio.create_task(gateway.call("POST", COMPLETIONS, data=memoryview(data)))
    await until(lambda: p.engine.seen)
    d.engine.resume.set()
    assert (await answer).text == OPENING
    assert len(p.engine.seen[0].body["user"]) == len(d.engine.seen[0].body["user"]) == 21 * MIB


async def test_a_declared_body_ten_times_the_limit_is_refused_unread(rig):
    (d,) = await rig.start("d")
    for expect in ((), ("Expect: 100-continue",)):
        async with raw_request(d, f"Content-Length: {640 * MIB}", *expect) as (reader, _):
            assert (await reader.readline()).startswith(b"HTTP/1.1 413")
            assert b"limit of 67108864 bytes" in await reader.readuntil(b"}}")
    assert (await d.post(PROMPT)).text == OPENING


async def test_a_chunked_body_ten_times_the_limit_is_not_held(rig):
    limit = 4 * MIB
    (d,) = await rig.start("d", max_body_bytes=limit)
    piece = chunk(b" " * (limit // 16))
    tracemalloc.start()
    try:
        async with raw_request(d, "Transfer-Encoding: chunked") as (reader, writer):
            status = asyncio.create_task(reader.readline())
            with suppress(ConnectionError):
                for _ in range(160):
                    writer.write(piece)
                    await writer.drain()
            assert (await status).startswith(b"HTTP/1.1 413")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * limit


async def test_a_slow_sender_is_refused(rig, monkeypatch):
    (d,) = await rig.start("d")
    monkeypatch.setattr(body_reader, "MAX_PAUSE_SECONDS", 0.1)
    async with raw_request(d, "Content-Length: 100000") as (reader, writer):
        status = asyncio.create_task(reader.readline())
        await until(lambda: writer.write(b" ") or status.done())
        assert status.result().startswith(b"HTTP/1.1 408")


async def test_headers_that_never_end_lose_their_connection(rig):
    (d,) = await rig.start("d", idle_timeout=0.1)
    reader, writer = await asyncio.open_connection("127.0.0.1", URL(d.url).port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nHost:")
    assert await asyncio.wait_for(reader.read(), 30) == b""
    writer.close()


@pytest.mark.slow
async def test_a_slow_reader_holds_up_only_its_own_engine_request(rig):
    d, gateway = await rig.start("d", "gateway")
    events, size = 4000, 64 << 10
    token = b'data: {"choices":[{"text":"%s"}]}\n\n' % (b"x" * size)
    d.engine.events = lambda *_: [token] * events
    data = json.dumps(STREAM | {"seed": 1}).encode()
    async with raw_request(gateway, f"Content-Length: {len(data)}") as (_, writer):
        writer.write(data)
        written = -1
        await until(lambda: d.engine.events_written)
        while written != (written := d.engine.events_written):
            for _ in range(20):
                assert (await gateway.post(PROMPT)).text == OPENING
        assert written < events // 2
    await rig.idle()
