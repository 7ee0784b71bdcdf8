"""A control plane, a prefill and a decode instance on three hosts, with mutual TLS between them.

Partitions lose packets in silence. The policy's deadlines are the defaults.
"""

import contextlib
import ssl
import threading

import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.admin_pb2 import TransferFilter
from kvrelay.v1.kv_pb2 import Hello, Read, ReaderFrame, SourceFrame
from kvrelay_connector.transport.connection import KV_PROTOCOL_VERSION, wrap
from tests.certificates import Authority
from tests.engines.answers import STREAMED, ask, assert_equal, greedy
from tests.engines.checks import assert_pulled
from tests.engines.fleet import Engine, metrics
from tests.engines.matrix.spread import CONTROL_PORT, HOSTS, KV_PORT, PEER_PORT, SpreadFleet
from tests.engines.models import TINY_CHUNK, tiny_args, tiny_model
from tests.engines.pair import Pair, fresh_prompt
from tests.engines.processes import eventually
from tests.engines.traps import background
from tests.hosts import Network

pytestmark = [pytest.mark.engine, pytest.mark.matrix]

INSTANCES = ("prefill", "decode")
OTHER = {"prefill": "decode", "decode": "prefill"}
DECODE_LOST = ("FAILED", "DECODE_LOST")
# Room for a silence and a connection attempt, and too little for `stall_timeout` to be what helps.
BOUND_SECONDS = 20
SHORT, LONG = 600, 2000
# A chunk takes 2 s, so a long prompt's pull has 14 s to go after its first.
SLOW = "2mbit"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    with Network(*HOSTS) as network, contextlib.ExitStack() as stack:
        plain = Engine(folder / "plain.log", tiny_model(), tiny_args())
        stack.callback(plain.close)
        fleet = stack.enter_context(contextlib.closing(SpreadFleet(folder, network)))
        for name in INSTANCES:
            fleet.serve(name, tiny_model(), tiny_args())
        plain.wait_ready()
        fleet.wait_ready()
        yield Pair(fleet, plain)


@pytest.fixture
def pair(running):
    """After each test the cluster must be whole again, through either sidecar."""
    yield running
    fleet = running.fleet

    def rejoined():
        for name in INSTANCES:
            gauges = metrics(fleet[name].http)
            assert gauges["kvrelay_sidecar_control_plane_connected"] == 1
            assert gauges["kvrelay_sidecar_unreachable_instances"] == 0
        assert [record.state for record in fleet.records()] == [types.INSTANCE_STATE_READY] * 2
        for name in INSTANCES:
            answer = ask(fleet[name].http, greedy(fresh_prompt(SHORT), 1))
            assert answer.headers["x-kvrelay-mode"] == "disaggregated"

    eventually(rejoined, BOUND_SECONDS, interval=0.2)
    running.assert_equal([SHORT, SHORT])
    assert_engines_empty(fleet)
    for name in INSTANCES:
        assert metrics(fleet[name].http).get("kvrelay_sidecar_engine_restarts_total") == 0


def assert_engines_empty(fleet):
    """By vLLM's own account and the sidecars', which need no control plane."""

    def empty():
        for name in INSTANCES:
            engine, sidecar = fleet[name].engine_metrics(), metrics(fleet[name].http)
            for gauge in ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"):
                assert engine.get(f"vllm:{gauge}") == 0, (name, gauge)
            for gauge in ("active_requests", "active_legs"):
                assert sidecar.get(f"kvrelay_sidecar_{gauge}") == 0, (name, gauge)

    eventually(empty, BOUND_SECONDS, interval=0.2)


class Request:
    """Sent at once, through the sidecar `via`."""

    def __init__(self, pair, via, tokens=SHORT, on_event=lambda _: None, **fields):
        self._plain = pair.plain
        self._body = greedy(fresh_prompt(tokens), **fields)
        self._asking = background(ask, pair.fleet[via].http, self._body, on_event)

    def answer(self):
        """It comes in time, and is plain vLLM's."""
        answer = self._asking.result(BOUND_SECONDS)
        assert_equal(answer, ask(self._plain.http, self._body))
        return answer


@contextlib.contextmanager
def mid_pull(pair, via):
    """A request, and its transfer's id, once some of its KV has arrived and most has not."""
    fleet = pair.fleet

    def begun():
        live = list(fleet.admin.transfers(TransferFilter(live=True)))
        assert live and live[0].tokens_pulled >= TINY_CHUNK
        return live[0].id

    with fleet.network.slowed("prefill", KV_PORT, "decode", SLOW):
        request = Request(pair, via, LONG)
        transfer_id = eventually(begun)
        assert fleet["prefill"].engine_metrics()["vllm:kv_cache_usage_perc"] > 0
        yield request, transfer_id


def transfer_ids(fleet):
    return {transfer.id for transfer in fleet.admin.transfers()}


def assert_ended(transfer, state, reason, *, in_mid_pull):
    """Whole chunks had arrived, or else nothing. If the decode engine went on, it did the rest."""
    assert transfer.state == types.TransferState.Value(f"TRANSFER_STATE_{state}"), transfer
    assert transfer.failure.reason == types.FailureReason.Value(f"FAILURE_REASON_{reason}")
    length, pulled = LONG if in_mid_pull else SHORT, transfer.tokens_pulled
    assert pulled in (range(TINY_CHUNK, length, TINY_CHUNK) if in_mid_pull else [0]), transfer
    assert (transfer.bytes_pulled > 0) == in_mid_pull, transfer
    if state == "RECOMPUTED":
        assert transfer.tokens_recomputed == length - pulled, transfer


def assert_alone(answer, reason):
    assert answer.headers["x-kvrelay-mode"] == "local"
    assert answer.headers["x-kvrelay-reason"] == reason


def test_requests_are_disaggregated_between_advertised_addresses(pair):
    network = pair.fleet.network
    for transfer in pair.assert_equal():
        assert (transfer.prefill, transfer.decode) == INSTANCES
    for name in INSTANCES:
        record, address = pair.fleet[name].record, network[name].address
        assert record.url == pair.fleet[name].url
        assert [rank.address for rank in record.engine.ranks] == [f"{address}:{KV_PORT}"]


@pytest.mark.parametrize(
    ("host", "port"),
    [("control", CONTROL_PORT), *((n, port) for n in INSTANCES for port in (PEER_PORT, KV_PORT))],
)
def test_each_port_has_its_hosts_certificate_and_asks_for_ours(running, tmp_path, host, port):
    network, ours = running.fleet.network, running.fleet.tls["client"]
    address = network[host].address

    def talk(context):
        """Say something that the port answers, and return the certificate that it showed."""
        sock = network["client"].connect(address, port)
        if context:
            context.set_alpn_protocols(["h2", "http/1.1"])
            sock = context.wrap_socket(sock, server_hostname=address)
        with sock:
            if port == KV_PORT:
                connection = wrap(sock)
                connection.send(ReaderFrame(hello=Hello(protocol_version=KV_PROTOCOL_VERSION)))
                connection.send(ReaderFrame(read=Read()))
                assert connection.receive(SourceFrame).HasField("failure")
            else:
                # gRPC speaks first, unless it has read HTTP/1.1 by then, and hangs up.
                if not (context and sock.selected_alpn_protocol() == "h2"):
                    sock.sendall(b"GET /kvrelay/status HTTP/1.1\r\nhost: x\r\n\r\n")
                if sock.recv(1) in (b"", b"\x15"):  # That byte begins a TLS alert.
                    raise ConnectionResetError
            return context and sock.getpeercert()

    member, anonymous, stranger = (ssl.create_default_context(cafile=ours.ca) for _ in range(3))
    member.load_cert_chain(ours.cert, ours.key)
    assert talk(member)["subjectAltName"] == (("IP Address", address),)
    foreign = Authority().issue(tmp_path, [network["client"].address])
    stranger.load_cert_chain(foreign.cert, foreign.key)
    for context in (None, anonymous, stranger):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            talk(context)


@pytest.mark.parametrize("via", INSTANCES)
def test_prefill_and_decode_parted_in_mid_pull(pair, via):
    fleet = pair.fleet
    with mid_pull(pair, via) as (request, transfer_id), fleet.network.partition(*INSTANCES):
        answer = request.answer()
        transfer = fleet.final(transfer_id)
        # The pull and a gateway on the far side wait out the same silence, and either may be first.
        gateway_first = via == "prefill" and transfer.state == types.TRANSFER_STATE_FAILED
        ending = DECODE_LOST if gateway_first else ("RECOMPUTED", "LINK_FAILED")
        assert_ended(transfer, *ending, in_mid_pull=True)
        assert_engines_empty(fleet)
    if via == "prefill":
        assert_alone(answer, "no_decode")


@pytest.mark.parametrize(
    ("via", "ending"), [("prefill", DECODE_LOST), ("decode", ("RECOMPUTED", "PREFILL_FAILED"))]
)
def test_prefill_and_decode_parted_while_idle(pair, via, ending):
    fleet = pair.fleet
    before = transfer_ids(fleet)
    # Just now, so that the next leg goes out on a connection that was kept alive.
    warming = ask(fleet[via].http, greedy(fresh_prompt(SHORT), 1))
    assert_pulled(warmed := fleet.transfer(warming), SHORT)
    with fleet.network.partition(*INSTANCES):
        Request(pair, via).answer()
        # The sidecar has learnt of the partition, and its next request does not try to cross it.
        assert_alone(Request(pair, via).answer(), f"no_{OTHER[via]}")
        assert metrics(fleet[via].http)["kvrelay_sidecar_unreachable_instances"] == 1
        [transfer_id] = transfer_ids(fleet) - before - {warmed.id}
        assert_ended(fleet.final(transfer_id), *ending, in_mid_pull=False)
        assert_engines_empty(fleet)


def test_a_stream_whose_decode_instance_is_cut_off_goes_on_elsewhere(pair):
    fleet, streaming = pair.fleet, threading.Event()
    continued = "kvrelay_sidecar_failovers_total:continued"
    before = metrics(fleet["prefill"].http)[continued]
    request = Request(pair, "prefill", SHORT, lambda _: streaming.set(), max_tokens=200, **STREAMED)
    assert streaming.wait(BOUND_SECONDS)
    with fleet.network.partition(*INSTANCES):
        answer = request.answer()

    assert_pulled(fleet.transfer(answer), SHORT)
    assert metrics(fleet["prefill"].http)[continued] == before + 1


@pytest.mark.parametrize("via", INSTANCES)
@pytest.mark.parametrize("cut_off", INSTANCES)
def test_an_instance_parted_from_the_control_plane(pair, cut_off, via):
    fleet, other = pair.fleet, OTHER[cut_off]
    instance_lost = DECODE_LOST if cut_off == "decode" else ("RECOMPUTED", "PREFILL_LOST")
    ending = ("CANCELLED", "GATEWAY_LOST") if via == cut_off else instance_lost
    before = transfer_ids(fleet)
    with mid_pull(pair, via) as (request, pulling), fleet.network.partition(cut_off, "control"):
        # Nobody has noticed yet, so the control plane pairs the one that it hears of.
        unheard, heard = Request(pair, cut_off), Request(pair, other)
        request.answer()
        heard.answer()
        assert_alone(unheard.answer(), "no_control_plane")

        assert_alone(Request(pair, cut_off).answer(), "no_control_plane")
        # The control plane may notice a heartbeat later than the sidecar. That ends the transfer.
        assert_ended(fleet.final(pulling), *ending, in_mid_pull=True)
        assert_alone(Request(pair, other).answer(), f"no_{cut_off}")
        [paired] = transfer_ids(fleet) - before - {pulling}
        assert_ended(fleet.final(paired), *instance_lost, in_mid_pull=False)
        assert_engines_empty(fleet)
