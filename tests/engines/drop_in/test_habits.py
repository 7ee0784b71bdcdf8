"""Dashboards, flags and routes, with tenants and the records of their requests."""

import json
import os
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.v1 import admin_pb2 as admin
from kvrelay_core.address import Address
from tests.engines.answers import ask, greedy, token_ids
from tests.engines.checks import COMPUTED, TRANSFERRED, assert_pulled
from tests.engines.drop_in.conftest import ORIGIN, SLOTS, key
from tests.engines.fleet import metrics
from tests.engines.models import BLOCK
from tests.engines.processes import eventually

pytestmark = [pytest.mark.engine, pytest.mark.every_release(matrix=True)]

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": [5], "max_tokens": 4000, "ignore_eos": True, "stream": True}


def open_stream(stack, client, **options):
    response = stack.enter_context(client.stream("POST", COMPLETIONS, json=ENDLESS, **options))
    stack.callback((lines := response.iter_lines()).close)
    assert next(lines).startswith("data: ")


def timed(fleet, request_id):
    def complete():
        request = fleet.admin.request(request_id)
        assert request.state == admin.REQUEST_STATE_ANSWERED
        assert all(leg.HasField("times") for leg in request.legs)
        return request

    return eventually(complete)


def kvrelay(fleet, *words):
    command = [sys.executable, "-m", "kvrelay_cli", *words, "--control", f"http://{fleet.address}"]
    return subprocess.run(
        command, env=os.environ | fleet.env, capture_output=True, text=True, check=True
    ).stdout


def test_a_sidecars_metrics_have_every_series_of_its_engine_and_what_clients_see(fleet):
    def series(client):
        families = text_string_to_metric_families(client.get("/metrics").text)
        return [(s.name, *sorted(s.labels.items())) for family in families for s in family.samples]

    decode = fleet["decode-0"]
    before = metrics(decode.http)
    ask(decode.http, greedy(token_ids(300, "metrics"), 20, stream=True))
    with decode.engine_http() as engine:
        engines = {each for each in series(engine) if each[0].startswith("vllm:")}
    relayed = series(decode.http)
    assert len(engines) > 300 and engines <= set(relayed) and len(set(relayed)) == len(relayed)
    counted = metrics(decode.http) - before
    assert counted["kvrelay_sidecar_time_to_first_token_seconds_count:team"] == 1
    assert 1 <= counted["kvrelay_sidecar_token_gap_seconds_count:team"] <= 20


def test_the_config_files_keys_certificate_and_root_path_are_the_sidecars(fleet):
    client, body = fleet["prefill-0"].http, greedy(token_ids(300, "root"))
    assert fleet["prefill-0"].record.url.startswith("https://")
    response = client.post(f"/llm{COMPLETIONS}", json=body, headers=key("second"))
    assert_pulled(fleet.transfer(response), 300)
    assert client.post(COMPLETIONS, json=body, headers=key("wrong")).status_code == 401
    for path in ("/v1/models", "/health", "/version", "/load", "/openapi.json", "/docs"):
        assert client.get(path).is_success and client.get(f"/llm{path}").is_success, path


def test_our_own_answers_have_the_engines_cors_headers(fleet):
    def allowed(origin):
        client, headers = fleet["decode-0"].http, {"origin": origin}
        responses = [
            client.get("/v1/models", headers=headers),
            client.post(COMPLETIONS, content=b"[" * 200, headers=headers),
            client.post(COMPLETIONS, json=greedy([5]), headers=headers),
        ]
        assert [response.status_code for response in responses] == [200, 400, 200]
        return {response.headers.get("access-control-allow-origin") for response in responses}

    assert (allowed(ORIGIN), allowed("https://stranger.example")) == ({ORIGIN}, {None})


def test_an_http_1_0_stream_closes_with_its_last_event(fleet):
    body, address = json.dumps(greedy([5], stream=True)), Address.parse(fleet["decode-0"].url)
    lines = [f"POST {COMPLETIONS} HTTP/1.0", "Connection: keep-alive"]
    lines += ["Authorization: Bearer team-key", "Content-Type: application/json"]
    lines += [f"Content-Length: {len(body)}", "", body]
    context = ssl.create_default_context(cafile=fleet.api_tls.ca)
    plain = socket.create_connection((address.host, address.port), timeout=20)
    with context.wrap_socket(plain, server_hostname=address.host) as sock:
        sock.sendall("\r\n".join(lines).encode())
        assert b"".join(iter(lambda: sock.recv(1 << 16), b"")).endswith(b"data: [DONE]\n\n")


def test_invocations_are_answered_as_their_own_route_would(fleet):
    client, body = fleet["decode-0"].http, greedy(token_ids(50, "invoked"))
    expected = ask(client, body).text
    whole = client.post("/invocations", json=body)
    assert whole.json()["choices"][0]["text"] == expected
    assert fleet.admin.request(whole.headers["x-request-id"]).local_reason == "unsplit_route"
    assert client.post("/invocations", json=body | {"stream": True}).text.endswith("[DONE]\n\n")


def test_a_request_on_one_engine_is_explained(fleet):
    with fleet.drained("prefill-0"):
        answer = ask(fleet["prefill-0"].http, greedy(token_ids(20, "alone"), stream=True))
    request = timed(fleet, name := answer.headers["x-request-id"])
    (leg,) = request.legs
    assert (leg.instance, request.gateway, request.tenant) == ("decode-0", "prefill-0", "team")
    assert leg.times.wire_ms == 0 < leg.times.compute_ms < request.first_token_ms
    assert "no_prefill" in kvrelay(fleet, "requests", "get", name)
    listed = json.loads(kvrelay(fleet, "requests", "list", "--limit=1", "--json"))
    assert [(it["id"], it["legs"][0]["kind"]) for it in listed] == [(name, "answer")]


def test_a_wait_for_a_full_decode_engine_is_its_queue_and_not_the_wire(fleet):
    decode, body = fleet["decode-0"], greedy(token_ids(300, "full"), stream=True)
    with ThreadPoolExecutor() as threads:
        with ExitStack() as streams:
            engine = streams.enter_context(decode.engine_http())
            for _ in range(SLOTS):  # Behind the control plane's back, or it would hold the request.
                open_stream(streams, engine, headers=key("engine"))
            asking = threads.submit(ask, decode.http, body)

            def has_waited():
                newest = next(fleet.admin.requests())
                assert (
                    newest.state == admin.REQUEST_STATE_RUNNING and newest.legs[0].times.compute_ms
                )
                assert newest.duration_ms > newest.legs[0].times.compute_ms + 3000

            eventually(has_waited)
        answer = asking.result()
    request, transfer = timed(fleet, answer.headers["x-request-id"]), fleet.transfer(answer)
    assert_pulled(transfer, 300)
    prefill, answering = (leg.times for leg in request.legs)
    assert answering.queue_ms > 2000 > max(answering.wire_ms, transfer.exposed_ms)
    parts = [ms for t in (prefill, answering) for ms in (t.queue_ms, t.wire_ms, t.compute_ms)]
    assert 0.5 * request.first_token_ms < sum(parts) < 1.1 * request.first_token_ms


def test_tenants_share_a_cache_unless_one_has_its_own(fleet):
    def computed(name):
        before = metrics(fleet["prefill-0"].http) + metrics(fleet["decode-0"].http)
        fleet["decode-0"].http.post(COMPLETIONS, json=body, headers=key(name)).raise_for_status()
        counted = metrics(fleet["prefill-0"].http) + metrics(fleet["decode-0"].http) - before
        return counted[COMPUTED] >= tokens, counted[TRANSFERRED]

    body = greedy(token_ids(tokens := 4 * BLOCK + 1, "tenants"))
    whole, cached = (True, tokens), (False, 0)
    assert list(map(computed, ["team", "other", "apart", "apart"])) == [whole, cached] * 2


def test_a_tenant_at_its_limit_is_refused_at_every_gateway_and_no_other_is(fleet):
    with ExitStack() as streams:
        open_stream(streams, fleet["decode-0"].http, headers=key("limited"))
        ours, theirs = (
            fleet["prefill-0"].http.post(COMPLETIONS, json=greedy([5]), headers=key(name))
            for name in ("limited", "team")
        )
    assert (ours.status_code, theirs.status_code) == (429, 200)
    assert "at its limit of 1" in ours.text and ours.headers["retry-after"]
