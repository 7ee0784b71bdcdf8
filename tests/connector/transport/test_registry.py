import typing

import pytest

from kvrelay_connector.state.messages import Settled
from kvrelay_connector.transport.registry import TRANSPORTS, offered
from kvrelay_connector.transport.tcp import TcpTransport
from kvrelay_core import engine_config
from tests.connector.workers import chunk, load


def test_every_transport_that_an_operator_can_name_is_registered():
    assert set(TRANSPORTS) == set(typing.get_args(engine_config.Transport))


@pytest.mark.parametrize(("preferred", "names"), [("tcp", ["tcp"]), ("nixl", ["nixl", "tcp"])])
def test_every_engine_offers_tcp_last(preferred, names):
    assert offered(preferred) == names


def test_a_new_transport_needs_only_a_class_and_a_name(worker, monkeypatch):
    moved = []

    class Recording(TcpTransport):
        def move(self, conversation):
            moved.append(conversation.fetch.transfer_id)
            super().move(conversation)

    monkeypatch.setitem(TRANSPORTS, "recording", Recording)
    p, d, whole = worker(), worker(transport="recording"), chunk(0, 8, [1, 2])
    p.compute(whole)
    d.apply([load([5, 6]), p.order(whole, transport="recording")])

    assert d.next(Settled).arrived_tokens == 8
    assert moved == ["t"] and d.contents([5, 6]) == p.contents([1, 2])
