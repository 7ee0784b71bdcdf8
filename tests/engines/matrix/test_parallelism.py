"""Engines of unequal parallelism. One fleet has them all, and each case drains the rest."""

import contextlib

import pytest

from tests.engines.fleet import Engine, Fleet
from tests.engines.matrix.harness import Pair
from tests.engines.models import BLOCK, TINY_CHUNK, TINY_LAYERS, tiny_args, tiny_model
from tests.kv_proxy import Cut

pytestmark = [pytest.mark.engine, pytest.mark.matrix]

# Keys and values of two heads, each 32 floats.
TOKEN_BYTES = TINY_LAYERS * 2 * 2 * 32 * 4

# With --enforce-eager, a CPU worker skips the warm-up that makes a later stage's input buffers,
# and dies on its first request. In this mode it warms up, and still compiles nothing.
_WARM = [*(arg for arg in tiny_args() if arg != "--enforce-eager"), "-cc.mode=1"]
ENGINES = {
    "prefill-0": tiny_args(),
    "prefill-tp2": [*tiny_args(), "-tp", 2],
    "prefill-pp2": [*_WARM, "-pp", 2],
    "decode-0": tiny_args(),
    "decode-tp2": [*tiny_args(), "-tp", 2],
}
CASES = {
    "tp 2 to 1": ("prefill-tp2", "decode-0"),
    "tp 1 to 2": ("prefill-0", "decode-tp2"),
    "tp 2 to 2": ("prefill-tp2", "decode-tp2"),
    "pp 2 to 1": ("prefill-pp2", "decode-0"),
    "pp 2 to tp 2": ("prefill-pp2", "decode-tp2"),
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallelism")
    with (
        contextlib.closing(Engine(folder / "plain.log", tiny_model(), tiny_args())) as plain,
        contextlib.closing(Fleet(folder)) as fleet,
    ):
        for name, args in ENGINES.items():
            fleet.serve(name, tiny_model(), args)
        plain.wait_ready()
        fleet.wait_ready()
        yield Pair(fleet, plain)


@pytest.fixture(params=CASES.values(), ids=CASES)
def ends(request, cluster):
    """The one prefill and the one decode instance that take work."""
    with cluster.fleet.drained(*ENGINES.keys() - request.param):
        yield request.param


def test_each_byte_moves_once_and_the_output_is_plain_vllms(cluster, ends):
    for transfer in [*cluster.assert_equal(), cluster.assert_pulls_only_the_rest()]:
        assert (transfer.prefill, transfer.decode) == ends
        assert transfer.bytes_pulled == -(-transfer.tokens_pulled // BLOCK) * BLOCK * TOKEN_BYTES


def test_a_cut_at_one_rank_loses_the_chunk_at_all(cluster, ends):
    def rule(passing):
        if passing.read.chunk.end_token > 2 * TINY_CHUNK and passing.index == 1:
            raise Cut

    @contextlib.contextmanager
    def cut(proxy):
        proxy.rule = rule
        try:
            yield
        finally:
            proxy.rule = None

    transfer = cluster.assert_survives_cut(cut=cut(cluster.fleet[ends[0]].proxies[-1]))
    assert (transfer.prefill, transfer.decode) == ends
