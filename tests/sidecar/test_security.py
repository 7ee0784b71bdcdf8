"""Each listener refuses a missing or wrong credential."""

import ssl

import aiohttp
import grpc
import pytest

from kvrelay_core.address import Address
from kvrelay_core.credentials import API_KEY, ClusterCredentials, Token
from kvrelay_core.errors import SetupError
from kvrelay_sidecar.api.routes import GENERATING, MODELS, STORED, TOKENIZING, VERSION
from tests.certificates import issue_certificates
from tests.sidecar.bench import OPENING, PROMPT, until

WRONG = ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic secret"})
RIGHT = {"Authorization": "Bearer secret"}


@pytest.mark.parametrize("variable", [API_KEY, "VLLM_API_KEY"])
async def test_the_api_key_guards_every_route_that_reaches_an_engine(bench, monkeypatch, variable):
    monkeypatch.setenv(variable, "secret")
    p, d = await bench.start("p", "d")
    for route in (*GENERATING, *TOKENIZING, *STORED, MODELS, VERSION):
        for headers in WRONG:
            path = route.path.format(response_id="x")
            result = await p.call(route.method, path, json=PROMPT, headers=headers)
            assert (result.status, result.json) == (401, {"error": "Unauthorized"})
    assert not d.engine.seen
    assert (await p.call("GET", "/health")).status == 200
    assert (await p.post(PROMPT, headers=RIGHT)).text == OPENING
    assert d.engine.seen[0].headers["authorization"] == "Bearer secret"


async def test_the_peer_listener_needs_the_cluster_token_and_the_engine_never_sees_it(bench):
    bench.credentials = ClusterCredentials(Token("secret"))
    p, d = await bench.start("p", "d")
    peer_url = d.sidecar.identity.peer_url
    for headers in WRONG:
        assert (await d.post(PROMPT, base=peer_url, headers=headers)).status == 401
        assert (await d.call("GET", "/kvrelay/status", peer_url, headers=headers)).status == 401
    assert (await p.post(PROMPT)).text == OPENING
    (seen,) = d.engine.seen
    assert "authorization" not in seen.headers


@pytest.mark.parametrize("offered", ["", "wrong"])
async def test_the_connector_needs_the_cluster_token(bench, offered):
    bench.credentials = ClusterCredentials(Token("secret"))
    await bench.start()
    d = await bench.add("d", attach=False)
    bench.attach(d, Token(offered))
    with pytest.raises(grpc.aio.AioRpcError) as refusal:
        await d.connector.task
    assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED


async def test_a_refused_sidecar_is_not_ready_and_logs_why(bench, caplog):
    bench.credentials = ClusterCredentials(Token("secret"))
    await bench.start()
    d = await bench.add("d", attach=False, credentials=ClusterCredentials(Token("mistaken")))
    bench.attach(d, Token("mistaken"))
    await until(lambda: "UNAUTHENTICATED" in caplog.text and d.status.HasField("engine"))
    assert (await d.call("GET", "/ready")).status == 503
    assert "mistaken" not in caplog.text


async def test_mutual_tls_covers_the_control_and_peer_connections(bench, tmp_path):
    tls = issue_certificates(tmp_path / "ours")
    bench.credentials = ClusterCredentials(tls=tls)
    p, d = await bench.start("p", "d")
    assert (await p.post(PROMPT)).text == OPENING

    anonymous = ssl.create_default_context(cafile=tls.ca)
    stranger = issue_certificates(tmp_path / "theirs").client_context()
    stranger.load_verify_locations(tls.ca)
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
async def test_no_listener_is_public_without_a_credential(bench, option, value, cause):
    await bench.start()
    with pytest.raises(SetupError, match=cause):
        await bench.add("d", **{option: value})
