"""Stripes on engines of two ranks, over NIXL, for a decode engine of one rank."""

import contextlib

import pytest

from tests.engines.answers import ask, assert_equal, greedy
from tests.engines.checks import assert_pulled
from tests.engines.fleet import Engine, Fleet
from tests.engines.models import TINY_CHUNK, tiny_args, tiny_model
from tests.engines.pair import fresh_prompt
from tests.engines.striped import RING, check_striped, striping
from tests.kv_proxy import Cut

pytestmark = [pytest.mark.engine, pytest.mark.matrix, pytest.mark.timeout(1200)]

LENGTH = 6 * TINY_CHUNK


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("stripes"), {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    with (
        contextlib.closing(Engine(folder / "plain.log", tiny_model(), tiny_args())) as plain,
        contextlib.closing(Fleet(folder, env)) as fleet,
    ):
        for name, ranks in zip((*RING, "decode-0"), (2, 2, 1), strict=True):
            args = [*tiny_args(), "-tp", ranks]
            fleet.serve(name, tiny_model(), args, flags=["--transport", "nixl"])
        plain.wait_ready()
        fleet.wait_ready()
        with striping(fleet):
            yield fleet, plain
        fleet.assert_clean()


@pytest.mark.parametrize("length", [LENGTH - 1, LENGTH, LENGTH + 1])
def test_each_token_is_computed_once(cluster, length):
    check_striped(*cluster, greedy(fresh_prompt(length)))


def test_a_stripe_that_one_rank_loses_is_confirmed_by_neither(cluster):
    fleet, plain = cluster
    body, kept = greedy(fresh_prompt(LENGTH)), 2 * TINY_CHUNK

    def cut(passing):
        chunk = passing.read.chunk
        if (chunk.start_token, chunk.end_token, passing.index) == (kept, kept + TINY_CHUNK, 1):
            for name in RING:
                fleet[name].proxies[1].rule = None
            raise Cut

    for name in RING:
        fleet[name].proxies[1].rule = cut
    answer = ask(fleet["decode-0"].http, body)
    assert_equal(answer, ask(plain.http, body))
    assert_pulled(last := fleet.transfer(answer), LENGTH)
    assert [chunk.end_token for chunk in last.attempts[0].chunks] in ([], [kept])
    assert (last.prefill_tokens.found, last.prefill_tokens.computed) == (kept, LENGTH - kept)
