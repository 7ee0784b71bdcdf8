"""The routes that are not split, the ones that are refused, and the sidecar's own."""

import asyncio

import aiohttp
import pytest

from kvrelay_core.address import Address
from kvrelay_sidecar.api.forms import model_of
from kvrelay_sidecar.gateway import scrape
from tests.sidecar.rig import OPENING, PROMPT, STREAM, until

INVOKE = "/invocations"


@pytest.mark.parametrize("fault", ["cut", "dead", 503])
async def test_an_unsplit_request_is_placed_and_starts_again_if_its_instance_fails(rig, fault):
    d0, d1 = await rig.start("d0", "d1")
    d0.engine.fail(fault)
    result = await d1.post(PROMPT | {"kv_transfer_params": {"kvrelay": {}}}, INVOKE)
    assert (result.status, result.headers["x-kvrelay-reason"]) == (200, "unsplit_route")
    assert d0.engine.seen[0].body == PROMPT and [seen.body for seen in d1.engine.seen] == [PROMPT]
    assert [list(pair.avoid) for pair in rig.control.got("pair")] == [[], ["d0"]]
    await rig.idle()


async def test_an_unsplit_stream_that_breaks_ends_with_an_error_and_is_not_repeated(rig):
    d0, d1 = await rig.start("d0", "d1")
    d0.engine.fail("cut", after=3)
    result = await d1.post(STREAM, INVOKE)
    assert result.text and b"cannot be continued exactly because of: its route" in result.body
    assert not d1.engine.seen


async def test_an_unsplit_request_avoids_the_sidecars_of_the_last_release(rig):
    _, d1 = await rig.start("d0", "d1")
    rig.control.change("d0", protocol_version=1)
    await until(lambda: d1.context.directory.get("d0").protocol_version)
    assert (await d1.post(PROMPT, INVOKE)).status == 200 and d1.engine.seen


async def test_a_forms_model_is_found_after_its_file():
    form = aiohttp.FormData()
    form.add_field("file", b'name="model"\r\n\r\nwrong\r\n', filename="model")
    form.add_field("model", "whisper")
    assert model_of(await form().as_bytes()) == "whisper"


async def test_a_route_about_one_engine_goes_to_the_sidecars_own(rig):
    await rig.start("d")
    other = await rig.add("d1", model="other")
    await rig.all_ready()
    assert (await other.call("GET", "/load")).json == {"route": "/load", "model": "other"}


async def test_metrics_have_the_engines_unless_it_hangs_and_liveness_waits_for_nothing(
    rig, monkeypatch
):
    (d,) = await rig.start("d")
    assert (await d.post(STREAM)).text == OPENING
    text = (await d.call("GET", "/metrics")).body.decode()
    assert text.endswith("\nvllm:up 1\n") and text.count("# HELP process_open_fds") == 1
    assert (
        d.metric("engine_metrics_up")
        == d.metric("time_to_first_token_seconds_count", tenant="")
        == 1
    )

    monkeypatch.setattr(scrape, "ENGINE_SECONDS", 0.05)
    d.engine.fault = "hang"
    text = (await d.call("GET", "/metrics")).body.decode()
    assert "kvrelay_sidecar_engine_metrics_up 0" in text and "vllm:" not in text
    assert (await d.call("GET", "/live")).status == 200


@pytest.mark.parametrize(("idle_timeout", "is_closed"), [(0.1, True), (600, False)])
async def test_the_idle_timeout_is_an_option(rig, idle_timeout, is_closed):
    (d,) = await rig.start("d", idle_timeout=idle_timeout)
    address = Address.parse(d.url)
    reader, writer = await asyncio.open_connection(address.host, address.port)
    writer.write(b"GET /live HTTP/1.1\r\nHost: x\r\n\r\n")
    done, pending = await asyncio.wait(
        [asyncio.create_task(reader.read())], timeout=20 if is_closed else 0.3
    )
    writer.close()
    await asyncio.gather(*pending)
    assert bool(done) == is_closed
