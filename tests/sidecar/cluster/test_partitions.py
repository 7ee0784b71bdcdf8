"""Packets between two sidecars vanish, while the control plane still hears from both."""

import asyncio
import contextlib
import ctypes
import socket
import struct

import psutil
import pytest
from yarl import URL

from kvrelay_sidecar.cluster import peer_server
from kvrelay_sidecar.http import client, dead_peers
from tests.sidecar.rig import COMPLETIONS, OPENING, PROMPT, STREAM, payloads, text_of, until

pytestmark = pytest.mark.slow

SILENCE = 1
_SO_ATTACH_FILTER, _SO_DETACH_FILTER = 26, 27
_RETURN_NOTHING = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(dead_peers, "_LOOK_SECONDS", 0.05)
    monkeypatch.setattr(client, "_CONNECT_SECONDS", SILENCE)


@contextlib.contextmanager
def cut_off(node):
    """This process's sockets at both ends of the node's peer port drop all that arrives."""
    port = URL(node.sidecar.identity.peer_url).port
    program = struct.pack("HP", 1, ctypes.addressof(_RETURN_NOTHING))

    def set_option(option, value):
        for found in psutil.Process().net_connections("tcp4"):
            if port in (found.laddr.port, found.raddr and found.raddr.port):
                sock = socket.fromfd(found.fd, found.family, found.type)
                with sock, contextlib.suppress(FileNotFoundError):  # It has no filter to detach.
                    sock.setsockopt(socket.SOL_SOCKET, option, value)

    try:
        set_option(_SO_ATTACH_FILTER, program)
    except PermissionError:
        pytest.skip("this kernel lets only root filter a TCP socket")
    try:
        yield
    finally:
        set_option(_SO_DETACH_FILTER, 0)


async def soon(awaitable):
    return await asyncio.wait_for(awaitable, 10)


@pytest.mark.parametrize("connection", ["kept alive", "new"])
async def test_a_decode_instance_is_avoided_until_it_can_be_reached_again(rig, connection):
    p, d1, d2 = await rig.start("p", "d1", "d2", silence=SILENCE)
    if connection == "kept alive":
        await p.post(PROMPT)
    with cut_off(d1):
        assert [(await soon(p.post(PROMPT))).text for _ in range(2)] == [OPENING] * 2
        assert [pair.avoid for pair in rig.control.got("pair")[-3:]] == [[], ["d1"], ["d1"]]
        assert p.metric("failovers_total", kind="restarted") == 1
    await until(lambda: not p.context.directory.to_probe())
    served = len(d1.engine.seen)
    assert (await p.post(PROMPT)).text == OPENING
    assert (len(d1.engine.seen), len(d2.engine.seen)) == (served + 1, 2)


async def test_the_only_instance_is_tried_though_it_was_cut_off(rig):
    p, d = await rig.start("p", "d")
    await p.connector.close()
    await until(lambda: not p.context.directory.has_spare("", ["d"]))
    with cut_off(d):
        assert (await soon(p.post(PROMPT | {"model": d.engine.model}))).status == 503
    assert (await p.post(PROMPT | {"model": d.engine.model})).text == OPENING


async def test_the_control_plane_hears_of_a_prefill_leg_that_is_cut_off(rig):
    p, d = await rig.start("p", "d", silence=SILENCE)
    for node in (p, d):
        node.engine.fail("hang")
    answer = d.begin(PROMPT)
    await until(lambda: p.engine.running)
    with cut_off(p):
        [finished] = await soon(until(lambda: rig.control.got("prefill_finished")))
    assert "silent" in finished.detail and not finished.status
    d.engine.resume.set()
    assert (await answer).text == OPENING
    await rig.idle()


async def test_a_stream_goes_on_elsewhere_and_its_first_engine_stops(rig, monkeypatch):
    monkeypatch.setattr(peer_server, "_DEAD_GATEWAY_SECONDS", SILENCE)
    d1, d2 = await rig.start("d1", "d2", silence=SILENCE)
    d1.engine.fail("hang", after=3)
    response = await rig.session.post(d2.url + COMPLETIONS, json=STREAM)
    with cut_off(d1):
        assert text_of(await soon(response.read())) == OPENING
        await soon(rig.idle())
    assert d1.engine.seen[0].cancelled
    assert d2.metric("failovers_total", kind="continued") == 1


@pytest.mark.parametrize("heals", [True, False])
async def test_a_stream_that_cannot_move_waits_for_the_stall_timeout(rig, heals):
    d1, d2 = await rig.start("d1", "d2", silence=SILENCE, stall=60 if heals else 0.5)
    d1.engine.fail("hang", after=3)
    response = await rig.session.post(d2.url + COMPLETIONS, json=STREAM | {"seed": 1})
    reading = asyncio.create_task(response.read())
    with cut_off(d1):
        await asyncio.wait([reading], timeout=3 * SILENCE if heals else 10)
        assert reading.done() != heals
    d1.engine.resume.set()
    last = payloads(await soon(reading))[-1]
    assert last["choices"][0]["finish_reason"] == "length" if heals else "error" in last


async def test_an_engine_that_takes_its_time_is_not_taken_for_a_partition(rig, monkeypatch):
    monkeypatch.setattr(peer_server, "_DEAD_GATEWAY_SECONDS", SILENCE)
    d1, d2 = await rig.start("d1", "d2", silence=SILENCE)
    d1.engine.fail("hang")
    answer = d2.begin(PROMPT)
    await asyncio.sleep(3 * SILENCE)
    d1.engine.resume.set()
    assert (await answer).text == OPENING
    assert not d2.engine.seen
