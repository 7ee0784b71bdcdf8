"""A history that only a host or disk tier has, on real engines with vLLM's OffloadingConnector."""

import contextlib
import json
from collections import Counter
from pathlib import Path
from uuid import uuid4

import pytest

from kvrelay.v1 import types_pb2 as types
from tests.engines.answers import ask, greedy
from tests.engines.checks import COMPUTED, TRANSFERRED, warm
from tests.engines.conversations import Conversation, chain_of
from tests.engines.fleet import Engine, Fleet
from tests.engines.models import BLOCK, TINY_LAYERS, tiny_args, tiny_model
from tests.engines.pair import fresh_prompt
from tests.engines.processes import eventually

pytestmark = [pytest.mark.engine, pytest.mark.matrix]

POOL_BLOCKS = 24
TOKEN_BYTES = TINY_LAYERS * 2 * 2 * 32 * 4  # Keys and values of two heads, in float32.
FOUND = "vllm:prompt_tokens_by_source_total:local_cache_hit"
LOADED_BYTES = "vllm:kv_offload_load_bytes_total"
ANSWERED = "vllm:request_success_total"
HOST, DISK = "decode-host", "decode-disk"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Pools of 3,000 tokens. One decode engine has a large host tier, from the command line. The
    other has a host tier no larger than its pool and a disk behind it, from a `--config` file."""
    folder, model = tmp_path_factory.mktemp("tiers"), tiny_model()
    args = tiny_args(blocks=POOL_BLOCKS + 1, max_len=POOL_BLOCKS * BLOCK)
    extra = {
        "spec_name": "TieringOffloadingSpec",
        "cpu_bytes_to_use": POOL_BLOCKS * BLOCK * TOKEN_BYTES,
        "secondary_tiers": [{"type": "fs", "root_dir": str(folder / "kv")}],
    }
    own = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "engine_id": str(uuid4())}
    own["kv_connector_extra_config"] = extra
    (config := folder / "vllm.yaml").write_text(f"kv-transfer-config: {json.dumps(own)}\n")
    with (
        contextlib.closing(Engine(folder / "plain.log", model, args)) as plain,
        contextlib.closing(Fleet(folder)) as fleet,
    ):
        fleet.serve("prefill-0", model, args)
        fleet.serve(HOST, model, [*args, "--kv-offloading-size", 0.25])
        fleet.serve(DISK, model, [*args, "--config", config])
        plain.wait_ready()
        fleet.wait_ready()
        with fleet.policy(min_remote_tokens=2 * BLOCK):
            yield fleet, plain
    # An engine that is killed leaves this behind.
    Path(f"/dev/shm/vllm_offload_{own['engine_id']}.mmap").unlink(missing_ok=True)


def counters(fleet):
    return {name: each.engine_metrics() for name, each in fleet.instances.items()}


def offloaded(fleet, plain, holder):
    """A conversation that the holder has answered, and that no block pool has any more."""
    chat = Conversation(fleet, plain, "ids")
    with fleet.drained(*{HOST, DISK} - {holder}):
        chat.turn(8 * BLOCK + 20)
    for _ in range(3):
        warm([fleet["prefill-0"], fleet[holder]], greedy(fresh_prompt(12 * BLOCK)))
    return chat


def turn(fleet, chat, words):
    """The turn's transfers, its new tokens, and what vLLM has counted on each engine."""
    body, before = chat.say(words), counters(fleet)
    answer = ask(fleet["prefill-0"].http, body)
    chain = chain_of(fleet, answer)

    def all_legs_counted():
        counted = {name: now - before[name] for name, now in counters(fleet).items()}
        assert sum(counted.values(), Counter())[ANSWERED] == 1 + len(chain)
        return counted

    counted = eventually(all_legs_counted, timeout=20)
    new = chat.hear(body, answer)
    for name, each in counted.items():
        print(name, *(each[key] for key in (FOUND, TRANSFERRED, COMPUTED, LOADED_BYTES)))
    assert sum(each[COMPUTED] for each in counted.values()) <= new + BLOCK
    assert all(transfer.state == types.TRANSFER_STATE_COMPLETED for transfer in chain), chain
    return chain, counted


def assert_loaded(counted, holder, tokens=8 * BLOCK):
    counts, medium = counted[holder], holder.removeprefix("decode-")
    assert counts[f"vllm:prompt_tokens_cached_by_source_total:{medium}"] == tokens
    assert (counts[TRANSFERRED], counts[LOADED_BYTES]) == (tokens, tokens * TOKEN_BYTES)


@pytest.mark.parametrize("holder", [HOST, DISK])
def test_the_engine_whose_tier_has_a_history_gets_its_next_turn(cluster, holder):
    fleet, plain = cluster
    chain, counted = turn(fleet, offloaded(fleet, plain, holder), 30)
    assert not chain and counted[holder][FOUND] == 0
    assert_loaded(counted, holder)
    fleet.assert_clean()


@pytest.mark.parametrize(("holder", "other"), [(HOST, DISK), (DISK, HOST)])
def test_another_decode_engine_borrows_it(cluster, holder, other):
    fleet, plain = cluster
    chat = offloaded(fleet, plain, holder)
    with fleet.drained(holder):
        [loan], counted = turn(fleet, chat, 30)
    assert (loan.prefill, loan.decode, loan.cached_only) == (holder, other, True)
    assert loan.prefill_tokens.loaded == loan.tokens_pulled == 8 * BLOCK
    assert_loaded(counted, holder)
    assert counted[holder][COMPUTED] == 1
    assert (counted[other][TRANSFERRED], counted[other][LOADED_BYTES]) == (8 * BLOCK, 0)
    fleet.assert_clean()


def test_the_prefill_engine_borrows_it_for_a_long_turn(cluster):
    fleet, plain = cluster
    chat = offloaded(fleet, plain, HOST)
    with fleet.drained(DISK), fleet.policy(min_remote_tokens=0):
        [loan, transfer], counted = turn(fleet, chat, 3 * BLOCK)
    assert (loan.prefill, loan.decode, transfer.decode) == (HOST, "prefill-0", HOST)
    assert loan.tokens_pulled == counted["prefill-0"][TRANSFERRED] == 8 * BLOCK
    assert counted[HOST][LOADED_BYTES] == 8 * BLOCK * TOKEN_BYTES
    assert transfer.tokens_cached == 8 * BLOCK  # What it had loaded in order to lend it.
    fleet.assert_clean()


def test_a_drain_hands_over_a_conversation_that_only_the_tier_has(cluster):
    fleet, plain = cluster
    chat = offloaded(fleet, plain, HOST)

    def has_drained():
        assert fleet[HOST].record.state == types.INSTANCE_STATE_DRAINED

    # Earlier tests' conversations follow this one, and may push it down to the other's tiers.
    with fleet.policy(handover_age="600s"), fleet.drained(HOST):
        eventually(has_drained, timeout=90)
        chain, counted = turn(fleet, chat, 30)
    assert not chain
    assert counted[DISK][FOUND] + counted[DISK][TRANSFERRED] == 8 * BLOCK
    fleet.assert_clean()
