"""Traces and metrics."""

import os
import re
import subprocess
import sys
from contextlib import nullcontext

import pytest
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from kvrelay_sidecar import sidecar
from kvrelay_sidecar.gateway import server
from tests.sidecar.rig import PROMPT, until

TRACE_ID, CLIENT_SPAN = "ab" * 16, "cd" * 8
TRACED = {"traceparent": f"00-{TRACE_ID}-{CLIENT_SPAN}-01"}


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(sidecar, "tracing", lambda *_: nullcontext(provider.get_tracer("test")))
    return lambda: {span.name: span for span in exporter.get_finished_spans()}


def parent_in(traceparent):
    return int(traceparent.split("-")[2], 16)


async def test_one_trace_runs_from_the_client_to_both_engines(spans, rig):
    p, d = await rig.start("p", "d")
    await p.post(PROMPT | {"model": "story"}, headers=TRACED)
    await until(lambda: len(spans()) == 3)

    request = spans()["kvrelay.request"]
    assert (request.kind, request.parent.span_id) == (SpanKind.SERVER, int(CLIENT_SPAN, 16))
    assert request.attributes["gen_ai.request.model"] == "story"
    assert request.attributes["gen_ai.operation.name"] == "text_completion"
    assert parent_in(rig.control.got("pair")[0].traceparent) == request.context.span_id
    for name, node in (("prefill", p), ("decode", d)):
        leg = spans()[f"kvrelay.leg.{name}"]
        assert leg.parent.span_id == request.context.span_id
        assert leg.attributes["kvrelay.transfer_id"] == "transfer-1"
        assert parent_in(node.engine.seen[0].headers["traceparent"]) == leg.context.span_id
    for span in spans().values():
        assert span.context.trace_id == int(TRACE_ID, 16)
        assert PROMPT["prompt"] not in span.to_json()


async def test_a_failure_and_a_fallback_show_on_the_span(spans, rig):
    (d,) = await rig.start("d")
    await rig.lose_control()
    d.engine.fail("cut")
    await d.post(PROMPT)
    assert {span.status.status_code for span in spans().values()} == {StatusCode.ERROR}
    assert spans()["kvrelay.request"].attributes["kvrelay.local_reason"] == "no_control_plane"


async def test_with_tracing_off_a_request_still_has_a_trace_id(rig):
    (d,) = await rig.start("d")
    for headers in (TRACED, {}, {"traceparent": "nonsense"}):
        await d.post(PROMPT, headers=headers)
    given, *made = (pair.traceparent for pair in rig.control.got("pair"))
    assert given == TRACED["traceparent"]
    assert all(re.fullmatch("00-[0-9a-f]{32}-0{16}-00", each) for each in made)
    assert [seen.headers.get("traceparent") for seen in d.engine.seen] == [given, None, None]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "says"),
    [("tracecontext", "traceparent"), ("none", "set()"), ("b4", "OTEL_PROPAGATORS: Propagator b4")],
)
def test_the_variable_names_the_formats_that_clients_may_use(names, says):
    code = "from kvrelay_core.telemetry import *; print(clients_propagator().fields)"
    env = os.environ | {"OTEL_PROPAGATORS": names}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert says in done.stdout + done.stderr


async def test_a_clients_context_is_read_only_in_those_formats(rig, monkeypatch):
    monkeypatch.setattr(server, "clients_propagator", lambda: CompositePropagator([]))
    (d,) = await rig.start("d")
    await d.post(PROMPT, headers=TRACED)
    assert "traceparent" not in d.engine.seen[0].headers


async def test_metrics_take_no_label_from_a_client(rig):
    (d,) = await rig.start("d")
    await d.post(PROMPT | {"model": "made-up"})
    await d.call("GET", "/v1/responses/made-up")
    exposition = (await d.call("GET", "/metrics")).body.decode()
    assert "made-up" not in exposition
    assert 'requests_total{mode="local",route="/v1/completions",status="404"} 1' in exposition
    assert "kvrelay_sidecar_time_to_first_byte_seconds_count" in exposition
