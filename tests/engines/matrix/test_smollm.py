"""A model of a real size at 1P+1D, with each scheduler and worker in a process of its own."""

import contextlib
import re

import pytest
from huggingface_hub.constants import HF_HUB_OFFLINE

from tests.engines.answers import ask, greedy, greedy_chat, token_ids
from tests.engines.checks import check_batch, check_cached_prefixes
from tests.engines.fleet import Engine, Fleet
from tests.engines.models import BLOCK, engine_args, hub_model, smollm_shaped

pytestmark = [pytest.mark.engine, pytest.mark.matrix]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARGS = engine_args(chunk=2 * BLOCK)


@contextlib.contextmanager
def serving(folder, model):
    with (
        contextlib.closing(Engine(folder / "plain.log", model, ARGS)) as plain,
        contextlib.closing(Fleet(folder, {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"})) as fleet,
    ):
        for name in ("prefill-0", "decode-0"):
            fleet.serve(name, model, ARGS, proxied=False)
        fleet.wait_ready()
        plain.wait_ready()
        yield fleet, plain


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("smollm"), smollm_shaped()) as running:
        yield running


@pytest.fixture
def both(running):
    yield running
    running[0].assert_clean()


@pytest.mark.trained
def test_a_trained_model_equals_plain_vllm_and_is_known_by_its_commit(tmp_path):
    story = " ".join(f"On day {n} the ferry carried {n * 7} sheep." for n in range(40))
    bodies = [greedy(token_ids(length, "smollm")) for length in (255, 256, 257)]
    with serving(tmp_path, hub_model(SMOLLM)) as (fleet, plain):
        transfers = check_batch(fleet, plain, [*bodies, greedy_chat(story)])
        fleet.assert_clean()
        # Offline, vLLM serves the cached folder in place of the name.
        identity = "[0-9a-f]{16}" if HF_HUB_OFFLINE else f"{SMOLLM}@[0-9a-f]{{40}}"
        for record in fleet.records():
            assert re.fullmatch(identity, record.engine.fingerprint["weights"])

    chunks = transfers[-1].attempts[0].chunks
    assert len(chunks) >= 3 and all(len(chunk.layer_pulled_ms) == 30 for chunk in chunks)


def test_every_chunk_is_on_its_way_before_its_last_layer_is_computed(both):
    fleet, _ = both
    transfer = fleet.transfer(ask(fleet["decode-0"].http, greedy(token_ids(512, "overlap"))))
    chunks = transfer.attempts[0].chunks
    assert len(chunks) == 2
    assert all(chunk.layer_pulled_ms[0] < chunk.layer_computed_ms[-1] for chunk in chunks)


@pytest.mark.parametrize("roles", [["prefill"], ["decode"], ["prefill", "decode"]], ids="+".join)
def test_a_cached_prefix(both, roles):
    check_cached_prefixes(*both, roles, BLOCK, tails=[BLOCK + 1, 2 * BLOCK])
