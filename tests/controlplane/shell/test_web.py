"""The status page, in headless Chromium."""

import os
import re
import shutil
from html.parser import HTMLParser

import aiohttp
import pytest

from kvrelay_core.credentials import Token
from tests.controlplane import messages as m
from tests.controlplane.wire import control_plane, output_of

MARKUP = '<img src=x onerror="document.title=1"><blink>&amp;'
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--virtual-time-budget=900",
    *["--no-sandbox"] * (os.geteuid() == 0),
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, **dict(attributes)})

    def handle_data(self, text):
        self.texts.append(text)

    def bars(self, kind):
        """Where each begins and ends, in percent."""
        styles = [e["style"] for e in self.elements if e.get("class") == f"bar {kind}"]
        places = [map(float, re.findall(r"([\d.]+)%", style)) for style in styles]
        return [(left, left + width) for left, width in places]


async def browse(url, folder):
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    profile = f"--user-data-dir={folder / 'profile'}"
    return Page(await output_of(chromium, *FLAGS, profile, "--dump-dom", url))


@pytest.mark.slow
async def test_the_page_draws_the_cluster_and_keeps_markup_as_text(tmp_path):
    policy = {"token_gap_objective": 0.25}
    async with control_plane(tmp_path, admin_token=Token("sesame"), policy=policy) as plane:
        for name in ("p0", "d0"):
            await plane.join(name, models=[MARKUP])
        await plane.join("d1", "starting")
        await plane.join_expert_pool()
        chosen = await plane.transfer("r1", model=MARKUP, client_request_id=MARKUP)
        failed = await plane.transfer("r2", model=MARKUP, recomputed=True)
        live = (await plane.sidecars["d0"].pair("r3", model=MARKUP)).transfer_id
        page = await browse(f"{plane.url.replace('://', '://me:sesame@')}/#{chosen}", tmp_path)

    assert {"live", "3 of 4", "starting", "paired", "link_failed", chosen} <= set(page.texts)
    assert [e["href"] for e in page.elements if e["tag"] == "a"] == [
        f"#{transfer}" for transfer in (live, failed, chosen) * 2
    ]
    assert {"Our queue", "answered", "running", "client-r2"} <= set(page.texts)
    assert {"Recommended instances", "Predicted first token"} <= set(page.texts)
    assert {"Experts", "layers.0.mlp to layers.1.mlp", "none"} <= set(page.texts)
    assert {"Requests by their objectives", "0.25 s"} <= set(page.texts)
    assert page.texts.count(MARKUP) == 5
    assert f"model {MARKUP} · request {MARKUP}" in page.texts
    assert not [e for e in page.elements if e["tag"] == "blink" or "onerror" in e]

    computes, pulls = page.bars("compute"), page.bars("pull")
    assert len(computes) == 2
    for compute, pull in zip(computes, pulls, strict=True):
        assert compute[0] < pull[0] < compute[1] < pull[1]


@pytest.mark.slow
async def test_the_page_has_a_lane_for_each_engine_of_a_striped_prompt(tmp_path):
    async with control_plane(tmp_path, policy={"min_stripe_gain": 0}) as plane:
        for name in ("p0", "p1", "d0"):
            decode = await plane.join(name, stripe_tokens=512, features=["FEATURE_LOANS"])
        await decode.stream.write(m.envelope(m.ask("r1", 1024)))
        pairing = await decode.hear("pairing")
        [first], last = pairing.earlier_legs, pairing.prefill
        for leg, sink, end, at in ((first, last.prefill, 512, 0), (last, "d0", 1024, 10)):
            await plane.sidecars[leg.prefill].say(m.lent(leg, end, 1024))
            await plane.sidecars[sink].say(m.waiting(leg, 1024), m.arrived(leg, 0, end, at=at))
        page = await browse(f"{plane.url}/#{last.transfer_id}", tmp_path)

    assert page.texts.count("stripes") == 2 and {"0\u2013512", "512\u20131,024"} <= set(page.texts)
    assert len(page.bars("compute")) == 3  # The third is the one chunk that holds both.


@pytest.mark.slow
async def test_an_empty_cluster_and_an_unknown_transfer_are_explained(tmp_path):
    async with control_plane(tmp_path) as plane:
        page = await browse(f"{plane.url}/#%3Cb%3Egone", tmp_path)
    assert "No sidecar has joined." in page.texts
    assert "No transfer <b>gone is live or remembered." in page.texts


async def test_of_too_many_instances_those_that_are_not_ready_are_listed_first(plane):
    await plane.join("p1", "starting")
    async with aiohttp.ClientSession(plane.url) as session:
        for query, ids in [({}, ["d0", "p0", "p1"]), ({"instances": 2}, ["p1", "d0"])]:
            async with session.get("/overview", params=query) as response:
                assert [each["id"] for each in (await response.json())["instances"]] == ids
        async with session.get("/overview", params={"instances": "-1"}) as response:
            assert response.status == 400


async def test_the_page_may_load_nothing_from_outside_and_changes_nothing(plane):
    leg = await plane.sidecars["d0"].pair("r1")
    await plane.sidecars["p0"].say(m.announced(leg, 0, 512))
    async with aiohttp.ClientSession(plane.url) as session:
        async with session.get("/") as response:
            rules = response.headers["Content-Security-Policy"].split("; ")
        assert "default-src 'none'" in rules
        assert {rule.split(" ", 1)[1] for rule in rules if "-src" in rule} == {"'none'", "'self'"}
        async with session.post("/overview") as response:
            assert response.status == 405
        async with session.get("/overview", params={"transfer": leg.transfer_id}) as response:
            overview = await response.text()
        assert leg.transfer_id in overview
        assert leg.read_token not in overview
