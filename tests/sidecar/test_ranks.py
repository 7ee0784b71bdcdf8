"""Which data-parallel rank a leg lands on, and the instances that take no legs at all."""

import pytest

from kvrelay.v1.cluster_pb2 import Directory, InstanceStatus, Pairing, Peer
from kvrelay.v1.types_pb2 import Role
from kvrelay_sidecar.cluster.directory import DRAINED, READY
from tests.sidecar.rig import OPENING, PROMPT, second_rank, until

RANK = "x-data-parallel-rank"


@pytest.fixture
async def nodes(rig):
    """A plain prefill instance, and a sidecar whose engine has two ranks."""
    p, d = await rig.start("p", "d")
    await second_rank(rig, d)
    rig.control.change("d", dp_rank=0)
    rig.control.change("d/dp1", dp_rank=1)
    await until(lambda: all(n.context.directory.is_data_parallel("") for n in (p, d)))
    await until(lambda: all(n.context.directory.get("d/dp1").dp_rank for n in (p, d)))
    return p, d


async def test_a_leg_lands_on_the_paired_rank_whatever_the_client_asks(rig, nodes):
    p, d = nodes
    d.engine.fail("hang")
    for gateway in nodes:
        for decode, rank in (("d", 0), ("d/dp1", 1)):
            rig.control.answer = lambda ask, decode=decode: Pairing(
                request_id=ask.request_id,
                decode=decode,
                prefill=rig.control.leg(ask.request_id, "p"),
            )
            p.engine.seen.clear()
            d.engine.resume.clear()
            answer = gateway.begin(PROMPT, headers={"X-Data-Parallel-Rank": str(1 - rank)})
            await until(lambda: d.engine.running and p.engine.seen)
            assert +d.sidecar.drain.engine.legs == {rank: 1}
            d.engine.resume.set()
            assert (await answer).text == OPENING
            assert d.engine.seen[-1].headers[RANK] == str(rank)
            assert RANK not in p.engine.seen[0].headers


async def test_ranks_are_told_apart_without_a_control_plane(rig, nodes):
    p, d = nodes
    rig.control.change("d", state=DRAINED)
    await until(lambda: all(n.context.directory.get("d").state == DRAINED for n in nodes))
    await rig.lose_control()
    for gateway in nodes:
        assert (await gateway.post(PROMPT)).text == OPENING
    assert [seen.headers[RANK] for seen in d.engine.seen] == ["1", "1"]

    for rank in (0, 1):
        probe = await p.call(
            "GET", "/kvrelay/status", d.sidecar.identity.peer_url, headers={RANK: str(rank)}
        )
        assert InstanceStatus.FromString(probe.body).engine.ranks[0].dp == rank
    absent = await p.post(PROMPT, base=d.sidecar.identity.peer_url, headers={RANK: "2"})
    assert absent.status == 503


async def test_a_response_is_not_split_where_vllm_would_pick_its_rank(nodes):
    result = await nodes[0].post({"input": "Tell me?"}, "/v1/responses")
    assert result.headers["x-kvrelay-reason"] == "data_parallel_response"


async def test_an_ffn_worker_is_never_routed_to(rig):
    (d,) = await rig.start("d")
    peers = [
        Peer(id=name, role=role, state=READY, models=rig.control.peers["d"].models)
        for name, role in (("ffn", Role.ROLE_FFN), ("other", Role.ROLE_DECODE))
    ]
    rig.control.tell("d", directory=Directory(peers=peers))
    directory = d.context.directory
    await until(lambda: directory.get("other"))
    assert directory.choose("", ["d", "other"]) is directory.any_engine(["d", "other"]) is None
