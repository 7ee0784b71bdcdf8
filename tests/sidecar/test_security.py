"""Each listener refuses a missing or wrong credential."""

import asyncio
import ssl
from dataclasses import replace

import aiohttp
import grpc
import pytest

from kvrelay.v1.connector_pb2_grpc import ConnectorServiceStub
from kvrelay_core.address import Address
from kvrelay_core.credentials import API_KEY, ClusterCredentials, Token
from kvrelay_core.errors import SetupError
from kvrelay_sidecar.api.routes import (
    GENERATING,
    MODELS,
    OWN_ENGINE,
    STORED,
    TOKENIZING,
    UNSPLIT,
    VERSION,
)
from tests.certificates import issue_certificates
from tests.sidecar.rig import OPENING, PROMPT, until

WRONG = ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic secret"})
RIGHT = {"Authorization": "Bearer secret"}


@pytest.mark.parametrize("variable", [API_KEY, "VLLM_API_KEY"])
async def test_the_api_key_guards_every_route_that_reaches_an_engine(rig, monkeypatch, variable):
    monkeypatch.setenv(variable, "secret")
    p, d = await rig.start("p", "d")
    for route in (*GENERATING, *UNSPLIT, *TOKENIZING, *STORED, *OWN_ENGINE, MODELS, VERSION):
        for headers in WRONG:
            path = route.path.format(response_id="x")
            result = await p.call(route.method, path, json=PROMPT, headers=headers)
            assert (result.status, result.json) == (401, {"error": "Unauthorized"})
    assert not d.engine.seen
    assert (await p.call("GET", "/health")).status == 200
    assert (await p.post(PROMPT, headers=RIGHT)).text == OPENING
    assert d.engine.seen[0].headers["authorization"] == "Bearer secret"


async def test_the_peer_listener_needs_the_cluster_token_and_the_engine_never_sees_it(rig):
    rig.credentials = ClusterCredentials(Token("secret"))
    p, d = await rig.start("p", "d")
    peer_url = d.sidecar.identity.peer_url
    for headers in WRONG:
        assert (await d.post(PROMPT, base=peer_url, headers=headers)).status == 401
        assert (await d.call("GET", "/kvrelay/status", peer_url, headers=headers)).status == 401
    assert (await p.post(PROMPT)).text == OPENING
    (seen,) = d.engine.seen
    assert "authorization" not in seen.headers


@pytest.mark.parametrize("offered", ["", "wrong"])
async def test_the_connector_needs_the_cluster_token(rig, offered):
    rig.credentials = ClusterCredentials(Token("secret"))
    await rig.start()
    d = await rig.add("d", attach=False)
    async with grpc.aio.insecure_channel(d.sidecar.connector_address) as channel:
        # It writes nothing: gRPC reports a write that races with the refusal as INTERNAL.
        call = ConnectorServiceStub(channel).Attach(metadata=Token(offered).metadata)
        assert await call.code() is grpc.StatusCode.UNAUTHENTICATED


async def test_a_refused_sidecar_is_not_ready_and_logs_why(rig, caplog):
    rig.credentials = ClusterCredentials(Token("secret"))
    await rig.start()
    d = await rig.add("d", attach=False, credentials=ClusterCredentials(Token("mistaken")))
    rig.attach(d, Token("mistaken"))
    await until(lambda: "UNAUTHENTICATED" in caplog.text and d.status.HasField("engine"))
    assert (await d.call("GET", "/ready")).status == 503
    assert "mistaken" not in caplog.text


async def test_mutual_tls_covers_the_control_and_peer_connections(rig, tmp_path, tmp_path_factory):
    tls = issue_certificates(tmp_path / "ours")
    rig.credentials = ClusterCredentials(tls=tls)
    await rig.start()
    sockets = tmp_path_factory.mktemp("s")
    p, d = [await rig.add(name, connector_listen=f"unix:{sockets / name}") for name in "pd"]
    await rig.all_ready()
    assert (await p.post(PROMPT)).text == OPENING

    anonymous = ssl.create_default_context(cafile=tls.ca)
    stranger = replace(issue_certificates(tmp_path / "theirs"), ca=tls.ca).client_context()
    for context in (anonymous, stranger):
        with pytest.raises(aiohttp.ClientError):
            await d.post(PROMPT, base=d.sidecar.identity.peer_url, ssl=context)
    assert len(d.engine.seen) == 1


@pytest.mark.parametrize(
    "option, value, cause",
    [
        ("listen", Address("0.0.0.0", 0), API_KEY),
        ("peer_listen", Address("0.0.0.0", 0), "peer listener"),
        ("kv_listen", Address("::", 0), "KV listener"),
        ("connector_listen", "0.0.0.0:0", "loopback"),
    ],
)
async def test_no_listener_is_public_without_a_credential(rig, option, value, cause):
    await rig.start()
    with pytest.raises(SetupError, match=cause):
        await rig.add("d", **{option: value})


async def test_without_a_cluster_credential_the_api_key_guards_the_peer_listener(rig, monkeypatch):
    monkeypatch.setenv(API_KEY, "secret")
    p, d = await rig.start("p", "d")
    for headers in WRONG:
        result = await d.post(PROMPT, base=d.sidecar.identity.peer_url, headers=headers)
        assert result.status == 401
    assert not d.engine.seen
    assert (await p.post(PROMPT, headers=RIGHT)).text == OPENING


async def test_mutual_tls_alone_allows_no_tcp_listener_for_the_connector(rig, tmp_path):
    tls = issue_certificates(tmp_path / "ours")
    await rig.start()
    with pytest.raises(SetupError, match=r"KVRELAY_CLUSTER_TOKEN.*unix:PATH"):
        await rig.add("d", credentials=ClusterCredentials(tls=tls))
    await rig.add("d", attach=False, credentials=ClusterCredentials(Token("secret"), tls))


async def test_a_preflight_is_answered_without_its_body_being_read(rig):
    (d,) = await rig.start("d")
    gateway = Address.parse(d.url.removeprefix("http://"))
    reader, writer = await asyncio.open_connection(gateway.host, gateway.port)
    writer.write(b"OPTIONS /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9999\r\n\r\n")
    assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
    writer.close()
