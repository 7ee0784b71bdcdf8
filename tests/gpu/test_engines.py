"""Whole engines on a real GPU, behind real sidecars and beside plain vLLM."""

import contextlib
import re
from importlib.util import find_spec

import pytest
import torch

from tests.engines.fleet import Engine
from tests.engines.models import TINY_CHUNK, tiny_model
from tests.engines.pair import pair
from tests.engines.processes import eventually
from tests.gpu.settings import DEVICE, EAGER, ENV, GRAPHS
from tests.gpu.slow_attention import LAYER_SECONDS

REHEARSAL = DEVICE == "standin"
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.engine,
    pytest.mark.skipif(
        not (REHEARSAL or torch.cuda.is_available()), reason="there is no CUDA device"
    ),
]
two_gpus = pytest.mark.skipif(
    not REHEARSAL and torch.cuda.device_count() < 2, reason="it takes two GPUs"
)
nixl = pytest.mark.skipif(not find_spec("nixl"), reason="NIXL is not installed")

OVER_NIXL = {"flags": ["--transport", "nixl"]}
PAIRS = [
    pytest.param({"args": EAGER}, id="eager"),
    pytest.param({"args": GRAPHS}, id="graphs"),
    pytest.param({"args": EAGER, **OVER_NIXL}, id="nixl", marks=nixl),
    pytest.param({"args": EAGER, "prefill": ["-tp", 2]}, id="tp2-to-tp1", marks=two_gpus),
    pytest.param(
        {"args": EAGER, "decode": ["-tp", 2], **OVER_NIXL},
        id="tp1-to-tp2-nixl",
        marks=[two_gpus, nixl],
    ),
]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    log = tmp_path_factory.mktemp("plain") / "plain.log"
    with contextlib.closing(Engine(log, tiny_model(), EAGER, ENV)) as engine:
        yield engine


@contextlib.contextmanager
def slow_attention(instance):
    with instance.engine_http() as engine:
        engine.post("/collective_rpc", json={"method": "slow_down_attention"}).raise_for_status()
        try:
            yield
        finally:
            engine.post("/collective_rpc", json={"method": "restore_attention"}).raise_for_status()


def assert_graphs_ran(fleet):
    """vLLM logs a table of its steps, with the kind of graph that each ran in."""

    def logged():
        for name, mode in {"prefill-0": "PIECEWISE", "decode-0": "FULL"}.items():
            eager = REHEARSAL or "--enforce-eager" in fleet[name].args
            modes = set(re.findall(r"\| ([A-Z]+) +\| \d", fleet[name].log.read_text()))
            assert modes == {"NONE"} if eager else mode in modes, modes

    eventually(logged, timeout=15)


class TestPair:
    @pytest.fixture(scope="class", params=PAIRS)
    @classmethod
    def engines(cls, request, tmp_path_factory, plain):
        folder = tmp_path_factory.mktemp("pair")
        with (
            pair(folder, tiny_model(), env=ENV, plain=plain, **request.param) as running,
            # An eager engine compiles each Triton kernel in the step that first needs it.
            running.fleet.policy(silence_timeout="60s", stall_timeout="120s"),
        ):
            yield running

    def test_answers_equal_plain_vllms(self, engines):
        engines.assert_equal()
        engines.assert_pulls_only_the_rest()

    def test_checksums_hold(self, engines):
        with engines.fleet.policy(checksum=True):
            engines.assert_equal()

    def test_a_cut_transfer_keeps_what_arrived(self, engines):
        engines.assert_survives_cut()

    def test_a_layer_travels_once_it_is_computed_and_while_later_ones_are(self, engines):
        with slow_attention(engines.fleet["prefill-0"]):
            [transfer] = engines.assert_equal([4 * TINY_CHUNK])
        chunks = transfer.attempts[0].chunks
        leads_ms = [chunk.layer_computed_ms[-1] - chunk.layer_pulled_ms[0] for chunk in chunks]
        assert max(leads_ms) > 1000 * LAYER_SECONDS, transfer

    def test_steps_run_in_graphs_unless_the_engines_are_eager(self, engines):
        engines.assert_equal([2 * TINY_CHUNK])
        assert_graphs_ran(engines.fleet)
