"""A real sidecar between a rank's stream and a fake control plane."""

import json
from contextlib import AsyncExitStack

import grpc
import pytest

from kvrelay.v1.experts_pb2 import ExpertMap, ExpertNeed, ExpertReplica, FollowRequest
from kvrelay.v1.experts_pb2_grpc import ExpertServiceStub
from kvrelay_core.credentials import ClusterCredentials, Token
from kvrelay_core.experts_config import ExpertsConfig
from kvrelay_sidecar.cluster.directory import READY, STARTING
from tests.sidecar.rig import Rig, until

pytestmark = pytest.mark.slow

COVERED = ExpertMap(replicas=[ExpertReplica(id="ffn-0")])


@pytest.fixture
async def rig():
    async with AsyncExitStack() as stack:
        rig = Rig(stack)
        rig.credentials = ClusterCredentials(Token("sesame"))
        await rig.start()
        yield rig


@pytest.fixture
async def node(rig):
    node = await rig.add("d", experts=ExpertsConfig())
    await until(lambda: node.status.HasField("engine") and node.context.control.joined)
    return node


async def follow(node, layers):
    channel = grpc.aio.insecure_channel(node.sidecar.connector_address)
    node.stack.push_async_callback(channel.close)
    stream = ExpertServiceStub(channel).Follow(metadata=Token("sesame").metadata)
    await stream.write(FollowRequest(need=ExpertNeed(layers=layers)))
    return stream


async def give_map(rig, stream, latest):
    rig.control.tell("d", expert_map=latest)
    assert (await stream.read()).map == latest


async def test_an_engine_without_the_plug_in_is_told_what_it_lacks(node):
    assert node.status.state == STARTING
    assert "--load-format kvrelay_experts" in node.status.detail
    settings = json.loads(node.status.detail.split("'")[1])
    assert settings == {"sidecar": node.sidecar.connector_address}


async def test_an_engine_is_ready_only_while_its_map_has_no_gap(rig, node):
    stream = await follow(node, ["a"])
    await until(lambda: node.status.detail == "waiting for a map of the FFN workers")
    await give_map(rig, stream, COVERED)
    assert node.status.state == READY and node.status.expert_need.covered
    await give_map(rig, stream, ExpertMap(gap="no worker for a"))
    assert (node.status.state, node.status.detail) == (STARTING, "no worker for a")
    assert node.status.HasField("engine"), "running requests would be given up"


async def test_the_last_map_outlives_the_control_plane_and_reaches_every_rank(rig, node):
    await give_map(rig, await follow(node, ["a"]), COVERED)
    await rig.lose_control()
    assert (await (await follow(node, ["b"])).read()).map == COVERED
    assert (node.status.state, list(node.status.expert_need.layers)) == (READY, ["a", "b"])


async def test_an_outage_takes_the_engine_out_until_it_is_over(rig, node):
    stream = await follow(node, ["a"])
    await give_map(rig, stream, COVERED)
    usage = {"calls": 3, "retries": {"link": 2, "made up": 1}}
    await stream.write(FollowRequest(outage="nobody answers", usage=usage))
    await until(lambda: node.status.detail == "nobody answers")
    assert not node.status.HasField("engine") and node.status.expert_need.outage
    await stream.write(FollowRequest())
    await until(lambda: node.status.state == READY)
    assert (node.metric("expert_outages_total"), node.metric("expert_calls_total")) == (1, 3)
    assert node.metric("expert_retries_total", cause="link") == 2


async def test_a_rank_needs_the_cluster_token(node):
    with pytest.raises(grpc.aio.AioRpcError, match="wrong or missing cluster token"):
        async with grpc.aio.insecure_channel(node.sidecar.connector_address) as channel:
            await ExpertServiceStub(channel).Follow().read()
