"""NIXL and unequal tensor parallelism on one cluster: two prefill ranks, and one decode rank."""

import pytest

from tests.engines.models import BLOCK, TINY_LAYERS, tiny_args, tiny_model
from tests.engines.pair import pair
from tests.engines.processes import eventually

pytestmark = [pytest.mark.engine, pytest.mark.every_release(matrix=True)]

# Keys and values, two heads of 32, in float32.
BLOCK_BYTES = TINY_LAYERS * BLOCK * 2 * 2 * 32 * 4


@pytest.fixture(scope="module")
def engines(tmp_path_factory, plain):
    with pair(
        tmp_path_factory.mktemp("nixl"),
        tiny_model(),
        tiny_args(),
        prefill=["-tp", 2],
        # As between two hosts. Through shared memory no read is ever in flight.
        env={"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"},
        plain=plain,
        flags=["--transport", "nixl"],
    ) as running:
        yield running


def test_an_idle_decode_engine_connects_to_every_prefill_rank(engines):
    prefill, decode = engines.fleet["prefill-0"], engines.fleet["decode-0"]
    assert [len(instance.record.engine.ranks) for instance in (prefill, decode)] == [2, 1]
    assert decode.record.engine.transports == ["nixl", "tcp"]

    def warmed():
        # The one that asked where the memory is, and one that is ready for the first read.
        assert all(len(proxy.open_connections) >= 2 for proxy in prefill.proxies)

    eventually(warmed)


def test_answers_equal_plain_vllms_and_nixl_brings_each_ranks_heads(engines):
    passed = []
    with engines.fleet.policy(checksum=True), engines.fleet.kv_rule(lambda _, p: passed.append(p)):
        transfers = engines.assert_equal()
        engines.assert_pulls_only_the_rest()

    assert passed and all(passing.read.one_sided and not passing.data for passing in passed)
    for transfer in transfers:
        assert transfer.bytes_pulled == -(-transfer.tokens_pulled // BLOCK) * BLOCK_BYTES > 0


def test_a_cut_transfer_keeps_what_arrived(engines):
    engines.assert_survives_cut()
