"""Engines that each span two hosts, which are network namespaces, with mutual TLS between them.

The prefill engine has a pipeline stage on each of its hosts, and the decode engine a shard.
"""

import signal

import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.admin_pb2 import TransferFilter
from tests.engines.answers import ask, assert_equal, greedy
from tests.engines.fleet import metrics
from tests.engines.matrix.spanning import spanning
from tests.engines.matrix.spread import KV_PORT
from tests.engines.models import BLOCK, TINY_CHUNK, TINY_LAYERS, tiny_args, tiny_model
from tests.engines.pair import Pair, fresh_prompt
from tests.engines.processes import eventually
from tests.engines.traps import background

pytestmark = [pytest.mark.engine, pytest.mark.matrix]

SPLITS = {"prefill": "--pipeline-parallel-size", "decode": "--tensor-parallel-size"}
# Keys and values of two heads, each 32 floats.
TOKEN_BYTES = TINY_LAYERS * 2 * 2 * 32 * 4


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spanning")
    with spanning(folder, tiny_model(), "prefill-1", "decode-1") as (fleet, plain):
        for name, split in SPLITS.items():
            fleet.span(name, tiny_model(), [*tiny_args(), split, 2])
        plain.wait_ready()
        fleet.wait_ready()
        yield Pair(fleet, plain)


def test_each_rank_serves_kv_on_its_own_host(pair):
    network = pair.fleet.network
    for name in SPLITS:
        expected = [f"{network[host].address}:{KV_PORT}" for host in (name, f"{name}-1")]
        assert [rank.address for rank in pair.fleet[name].record.engine.ranks] == expected


def test_each_byte_moves_once_and_the_output_is_plain_vllms(pair):
    for transfer in [*pair.assert_equal(), pair.assert_pulls_only_the_rest()]:
        assert (transfer.prefill, transfer.decode) == ("prefill", "decode")
        assert transfer.bytes_pulled == -(-transfer.tokens_pulled // BLOCK) * BLOCK * TOKEN_BYTES


def test_a_cut_between_the_two_other_nodes_keeps_the_chunks_before_it(pair):
    fleet, length = pair.fleet, 1200
    body = greedy(fresh_prompt(length))

    def begun():
        live = list(fleet.admin.transfers(TransferFilter(live=True)))
        assert live and live[0].tokens_pulled >= TINY_CHUNK

    with (
        fleet.policy(link_failure_threshold=1000),
        fleet.network.slowed("prefill-1", KV_PORT, "decode-1", "500kbit"),
    ):
        asking = background(ask, fleet["decode"].http, body)
        eventually(begun)
        with fleet.network.partition("prefill-1", "decode-1"):
            answer = asking.result(120)
            transfer = fleet.transfer(answer)

    assert_equal(answer, ask(pair.plain.http, body))
    assert transfer.state == types.TRANSFER_STATE_RECOMPUTED, transfer
    assert transfer.failure.reason == types.FAILURE_REASON_LINK_FAILED, transfer
    assert transfer.tokens_pulled in range(TINY_CHUNK, length, TINY_CHUNK), transfer
    assert transfer.tokens_recomputed == length - transfer.tokens_pulled, transfer
    fleet.assert_clean()
    pair.assert_equal([length])


def test_an_engine_whose_other_node_dies_is_left_out_and_comes_back_with_it(pair):
    fleet, body = pair.fleet, greedy(fresh_prompt(600))
    fleet.ended_lives.add(fleet["decode"].record.engine.incarnation)
    fleet.others["decode"].signal(signal.SIGKILL)

    def waits():
        assert fleet["decode"].record.detail == "waiting for the engine's node 1"

    eventually(waits)
    answer = ask(fleet["decode"].http, body)
    assert answer.headers["x-kvrelay-reason"] == "no_decode"
    assert_equal(answer, ask(pair.plain.http, body))

    fleet.start_other("decode")
    fleet.wait_ready()

    # No request has run in this life, so these are what the scheduler told its far rank to open.
    def connected_ahead():
        peers = fleet.network["decode-1"].run("ss -Htn state established")
        for host in ("prefill", "prefill-1"):
            assert f"{fleet.network[host].address}:{KV_PORT}" in peers

    eventually(connected_ahead)
    pair.assert_equal([600])


def test_ranks_on_both_hosts_leave_their_experts_to_a_pool(tmp_path):
    model, args = tiny_model("moe"), tiny_args()
    with spanning(tmp_path, model, "decode-1", "ffn") as (fleet, plain):
        worker = ["kvrelay_cli", "ffn", model, "--control", fleet.address, "--listen", "0.0.0.0:0"]
        fleet.others["ffn"] = fleet.run_on("ffn", [*worker, "--", *args])
        fleet.span("decode", model, [*args, "-tp", 2], ["--remote-experts"])
        plain.wait_ready()
        fleet.wait_ready()

        body = greedy(fresh_prompt(300))
        answer = ask(fleet["decode"].http, body)
        assert_equal(answer, ask(plain.http, body))

        # Each rank sends half of a step's tokens, so this is whole only if both have reported.
        def all_counted():
            sent = metrics(fleet["decode"].http)["kvrelay_sidecar_expert_tokens_total"]
            assert sent == TINY_LAYERS * (sum(answer.usage) - 1)

        eventually(all_counted, timeout=20)
