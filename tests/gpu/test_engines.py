"""Whole engines on a real GPU, behind real sidecars and beside plain vLLM."""

import contextlib
import re
from importlib.util import find_spec

import pytest
import torch

from tests.engines.answers import ask, assert_equal, greedy
from tests.engines.check_command import assert_sound
from tests.engines.checks import COMPUTED, TRANSFERRED, assert_pulled
from tests.engines.fleet import Engine, Fleet
from tests.engines.models import TINY_CHUNK, tiny_model
from tests.engines.pair import fresh_prompt, pair
from tests.engines.processes import eventually
from tests.engines.striped import RING, check_striped, counters, striping, transfers_of
from tests.gpu.settings import AS_DEPLOYED, DEVICE, EAGER, ENV, GRAPHS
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

TRANSPORTS = ["tcp", pytest.param("nixl", marks=nixl)]
OVER_NIXL = {"flags": ["--transport", "nixl"]}
PAIRS = [
    pytest.param({"args": EAGER}, id="eager"),
    pytest.param({"args": GRAPHS}, id="graphs"),
    pytest.param({"args": GRAPHS, **OVER_NIXL}, id="nixl", marks=nixl),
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


class TestStripes:
    @pytest.fixture(scope="class", params=TRANSPORTS)
    @classmethod
    def fleet(cls, request, tmp_path_factory, plain):
        with contextlib.closing(Fleet(tmp_path_factory.mktemp("ring"), ENV)) as fleet:
            for name in (*RING, "decode-0"):
                fleet.serve(name, tiny_model(), GRAPHS, flags=["--transport", request.param])
            plain.wait_ready()
            fleet.wait_ready()
            with striping(fleet, link_failure_threshold=1000):
                yield fleet

    @pytest.mark.parametrize("slow", RING)
    def test_a_stripe_is_right_though_an_engines_thread_runs_ahead(self, fleet, plain, slow):
        with slow_attention(fleet[slow]):
            check_striped(fleet, plain, greedy(fresh_prompt(6 * TINY_CHUNK)))
        fleet.assert_clean()

    @pytest.mark.skipif(REHEARSAL, reason="only a GPU has graphs")
    def test_a_stripe_in_a_full_graph_is_computed_again(self, fleet, plain):
        """The last stripe is one token, which vLLM runs as a decode, without the layers' hooks."""
        body = greedy(fresh_prompt(length := 2 * TINY_CHUNK + 1))
        counted = counters(fleet.instances.values())
        answer = ask(fleet["decode-0"].http, body)
        assert_equal(answer, ask(plain.http, body))
        assert_pulled(last := fleet.transfer(answer), length)
        failures = [it.failure.detail for it in transfers_of(fleet, answer)]
        assert "vLLM did not wait for each layer" in failures, failures
        assert len(last.attempts) == 2

        def vllm_agrees():
            """At most that token and the stripe that it was pulling are computed twice."""
            counts = counted()
            assert (counts["decode-0"][TRANSFERRED], counts["decode-0"][COMPUTED]) == (length, 0)
            again = sum(counts[name][COMPUTED] for name in RING) - length
            assert 0 <= again <= TINY_CHUNK + 1, counts

        eventually(vllm_agrees, timeout=20)
        fleet.assert_clean()


@pytest.mark.skipif(REHEARSAL, reason="only a GPU has an extensible cache")
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_cache_that_vllm_sizes_itself_passes_the_check(tmp_path, transport):
    flags = ["--transport", transport, "--start-lock", tmp_path / "gpu.lock"]
    with contextlib.closing(Fleet(tmp_path, ENV)) as fleet:
        for name in ("prefill-0", "decode-0"):
            fleet.serve(name, tiny_model(), AS_DEPLOYED, flags=flags)
        fleet.wait_ready()
        assert_sound(fleet)
        fleet.assert_clean()
