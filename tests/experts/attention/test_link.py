"""A rank's link, against the sidecar's real relay."""

import asyncio
import threading
from contextlib import closing

import grpc
import pytest

from kvrelay.v1.cluster_pb2 import InstanceStatus
from kvrelay.v1.experts_pb2 import ExpertMap, ExpertNeed
from kvrelay.v1.experts_pb2_grpc import add_ExpertServiceServicer_to_server
from kvrelay_core.experts_config import ExpertsConfig
from kvrelay_experts.attention.link import ExpertMapLink
from kvrelay_sidecar.engine.experts import ExpertRelay
from kvrelay_sidecar.telemetry.metrics import Metrics
from tests.experts.rig import Rig, exchange, expected, routed
from tests.sidecar.rig import until

pytestmark = pytest.mark.slow


async def test_the_map_comes_down_and_the_need_goes_up_until_the_link_closes(tmp_path):
    def needed_layers():
        relay.amend(status := InstanceStatus())
        return status.expert_need.layers

    target, server, batch = f"unix:{tmp_path}/s", grpc.aio.server(), routed(3)
    with Rig() as rig:
        token, client = rig.credentials.token, rig.client()
        relay = ExpertRelay(ExpertsConfig(), token, Metrics())
        add_ExpertServiceServicer_to_server(relay, server)
        server.add_insecure_port(target)
        await server.start()
        try:
            with closing(ExpertMapLink(target, token, ExpertNeed(layers=["a"]), client)):
                await until(lambda: needed_layers() == ["a"])
                relay.receive(ExpertMap(replicas=[rig.worker().entry]))
                await until(lambda: any(replica.channels for replica in client._replicas))
                assert (await asyncio.to_thread(exchange, client, batch)).equal(expected(batch))
            await until(lambda: not needed_layers())
            await until(lambda: "kvrelay-experts" not in {t.name for t in threading.enumerate()})
        finally:
            await server.stop(None)
