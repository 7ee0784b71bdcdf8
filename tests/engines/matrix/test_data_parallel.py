"""Two data-parallel ranks on each side: four block pools behind two servers."""

import pytest

from kvrelay.v1 import types_pb2 as types
from tests.engines.models import tiny_args, tiny_model
from tests.engines.pair import pair
from tests.engines.processes import eventually

pytestmark = [pytest.mark.engine, pytest.mark.matrix, pytest.mark.every_release]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    two = ["--data-parallel-size", 2]
    folder, flags = tmp_path_factory.mktemp("dp"), ["--ranks", 2]
    with pair(folder, tiny_model(), tiny_args(), prefill=two, decode=two, flags=flags) as running:
        yield running


def test_every_rank_is_paired_and_equals_plain_vllm(ranks):
    transfers = ranks.assert_equal(range(900, 1000, 10))
    assert {t.prefill for t in transfers} == {"prefill-0", "prefill-0/dp1"}
    assert {t.decode for t in transfers} == {"decode-0", "decode-0/dp1"}


def test_a_cut_transfer_is_survived(ranks):
    with ranks.fleet.policy(max_attempts=1):
        ranks.assert_survives_cut()


def test_a_rank_drains_alone_or_with_its_server(ranks):
    fleet = ranks.fleet

    def drained(*names):
        found = {r.id for r in fleet.records() if r.state == types.INSTANCE_STATE_DRAINED}
        assert found == set(names)

    with fleet.drained("prefill-0"):
        eventually(lambda: drained("prefill-0", "prefill-0/dp1"))
    fleet.admin.drain("decode-0/dp1")
    try:
        eventually(lambda: drained("decode-0/dp1"))
    finally:
        fleet.admin.resume("decode-0/dp1")
