"""Engines of unequal parallelism. One fleet has them all, and each case drains the rest."""

import contextlib
import copy

import pytest

from tests.engines.fleet import Engine, Fleet
from tests.engines.models import BLOCK, TINY_CHUNK, TINY_LAYERS, tiny_args, tiny_model
from tests.engines.pair import Pair
from tests.engines.processes import eventually
from tests.engines.traps import cut_at

# Eighteen processes import vLLM before the first test.
pytestmark = [
    pytest.mark.engine,
    pytest.mark.matrix,
    pytest.mark.every_release,
    pytest.mark.timeout(1200),
]

# Keys and values of two heads, each 32 floats.
TOKEN_BYTES = TINY_LAYERS * 2 * 2 * 32 * 4

# With --enforce-eager, a CPU worker skips the warm-up that makes a later stage's input buffers,
# and dies on its first request. In this mode it warms up, and still compiles nothing.
_WARM = [arg for arg in tiny_args() if arg != "--enforce-eager"]
_WARM += ["--compilation-config", '{"mode": 1, "backend": "eager"}']
ENGINES = {
    "prefill-tp1": tiny_args(),
    "prefill-tp2": [*tiny_args(), "-tp", 2],
    "prefill-pp2": [*_WARM, "-pp", 2],
    "decode-tp1": tiny_args(),
    "decode-tp2": [*tiny_args(), "-tp", 2],
}
CASES = {
    "tp 2 to 1": ("prefill-tp2", "decode-tp1"),
    "tp 1 to 2": ("prefill-tp1", "decode-tp2"),
    "tp 2 to 2": ("prefill-tp2", "decode-tp2"),
    "pp 2 to 1": ("prefill-pp2", "decode-tp1"),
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

        def registered():
            assert len(fleet.records()) == len(ENGINES)

        eventually(registered)
        yield fleet, plain


@pytest.fixture(params=CASES.values(), ids=list(CASES))
def pair(request, cluster):
    """The fleet, seen as the only two of its instances that take work."""
    fleet, plain = cluster
    prefill, decode = request.param
    view = copy.copy(fleet)
    view.instances = {"prefill-0": fleet[prefill], "decode-0": fleet[decode]}
    with fleet.drained(*ENGINES.keys() - {prefill, decode}):
        view.wait_ready()
        yield Pair(view, plain)


def test_each_byte_moves_once_and_the_output_is_plain_vllms(pair):
    for transfer in [*pair.assert_equal(), pair.assert_pulls_only_the_rest()]:
        assert {transfer.prefill, transfer.decode} == pair.fleet.ids
        assert transfer.bytes_pulled == -(-transfer.tokens_pulled // BLOCK) * BLOCK * TOKEN_BYTES


def test_a_cut_at_one_rank_voids_the_chunk_and_keeps_those_before(pair):
    @contextlib.contextmanager
    def cut(proxy):
        proxy.rule = cut_at(2 * TINY_CHUNK, 1)
        try:
            yield
        finally:
            proxy.rule = None

    transfer = pair.assert_survives_cut(cut=cut(pair.fleet["prefill-0"].proxies[-1]))
    assert {transfer.prefill, transfer.decode} == pair.fleet.ids
