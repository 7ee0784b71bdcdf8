"""Warm and Disconnect, with no step to carry them."""

import contextlib

import psutil
import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.connector_pb2 import Command, Disconnect, Warm
from kvrelay_connector.state.messages import Settled
from kvrelay_connector.transport.command_sender import CommandSender
from kvrelay_core.credentials import ClusterCredentials
from tests.connector.transport.nixl.reads import FIRST, LOCAL, SECOND, sockets
from tests.connector.workers import load
from tests.engines.processes import eventually

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("transport", "connections"), [("tcp", 1), ("nixl", 2)])
def test_warming_opens_all_that_a_read_needs_and_disconnecting_drops_it(
    p, d, proxy, transport, connections
):
    topology = p.topology
    ranks = [types.Rank(address=str(d.address))]
    engine = types.Engine(incarnation="life", ranks=ranks, topology=topology)
    ranks = [types.Rank(address=str(proxy.address))]
    warm = Warm(incarnation="life", ranks=ranks, topology=topology, transport=transport)
    p.compute(FIRST, SECOND)

    def are_open(count):
        assert len(proxy.open_connections) == count

    with contextlib.closing(CommandSender(engine, ClusterCredentials())) as command_sender:
        for _ in range(2):  # An incarnation comes back if its sidecar only lost touch.
            command_sender.deliver(Command(warm=warm))
            eventually(lambda: are_open(connections), interval=0.01)
            warmed = {c.laddr for c in sockets(psutil.CONN_ESTABLISHED)}
            d.apply([load(LOCAL), p.order(FIRST, SECOND, via=proxy.address, transport=transport)])
            assert d.next(Settled).arrived_tokens == 16
            assert {c.laddr for c in sockets(psutil.CONN_ESTABLISHED)} <= warmed

            command_sender.deliver(Command(disconnect=Disconnect(incarnation="life")))
            eventually(lambda: are_open(0), interval=0.01)
            assert transport == "tcp" or not d._reader.transport("nixl")._sources.agent()._known
