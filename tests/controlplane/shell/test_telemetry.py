"""Metrics, spans and logs, and the dashboard, alerts and docs that name them."""

import json
import logging
import re
import shutil
from types import SimpleNamespace

import aiohttp
import pytest
import yaml
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode
from prometheus_client.openmetrics.parser import (
    text_string_to_metric_families as openmetrics_families,
)
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.v1.connector_pb2 import CacheUpdate
from kvrelay_controlplane.shell.election import LeaderStatus
from kvrelay_controlplane.shell.telemetry import logs
from kvrelay_controlplane.shell.telemetry.metrics import Metrics
from kvrelay_controlplane.shell.telemetry.spans import Spans
from kvrelay_core.credentials import Token
from kvrelay_core.experts_config import ExpertsConfig
from kvrelay_sidecar.engine.experts import ExpertRelay
from kvrelay_sidecar.telemetry.metrics import Metrics as SidecarMetrics
from tests.controlplane import messages as m
from tests.controlplane.planning.test_striping import Ring
from tests.controlplane.scenario import Scenario
from tests.controlplane.wire import control_plane, output_of
from tests.project.tools import ROOT

ALERTS = ROOT / "deploy/prometheus/alerts.yml"
DASHBOARD = ROOT / "deploy/grafana/dashboard.json"
METRIC = re.compile(r"\bkvrelay_[a-z_]+")


async def scrape(plane, accept="", parse=text_string_to_metric_families):
    async with aiohttp.request("GET", f"{plane.url}/metrics", headers={"Accept": accept}) as reply:
        text = await reply.text()
    samples = (sample for family in parse(text) for sample in family.samples)
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


async def test_metrics_count_what_happened(plane):
    await plane.transfer("r1")
    await plane.transfer("r2", recomputed=True)
    await plane.sidecars["d0"].say(m.ask("r3", 5), m.ask("r4", model="a client's words"))
    values = await scrape(plane)
    expected = {
        "kvrelay_transfers_total none completed": 1,
        "kvrelay_transfers_total link_failed recomputed": 1,
        "kvrelay_attempt_failures_total link_failed": 1,
        "kvrelay_attempt_failures_total checksum_mismatch": 0,
        "kvrelay_local_requests_total short_prompt": 1,
        "kvrelay_refusals_total unknown_model": 1,
        "kvrelay_tokens_pulled_total": 1512,
        "kvrelay_tokens_recomputed_total": 488,
        "kvrelay_pulled_bytes_total": 1_512_000,
        "kvrelay_exposed_seconds_sum": 0.005,
        "kvrelay_queue_wait_seconds_count": 3,
        "kvrelay_instances prefill ready": 1,
        "kvrelay_active_requests d0": 1,
        "kvrelay_live_transfers": 0,
    }
    assert {name: values.get(name) for name in expected} == expected
    assert not [name for name in values if "a client's words" in name]


async def test_metrics_show_caches_forecasts_recommendations_and_shards(plane):
    await plane.join_expert_pool()
    await plane.sidecars["p0"].say(CacheUpdate(sequence=1, complete=True, stored=[7, 8]))
    await plane.transfer("r1", prefix={"keys": [7, 9], "end_tokens": [384, 896]})
    values = await scrape(plane)
    expected = {
        "kvrelay_cached_keys": 2,
        "kvrelay_resyncs_total": 2,
        "kvrelay_tokens_prompt_total": 1000,
        "kvrelay_tokens_reused_total": 384,
        "kvrelay_forecast_ratio_count": 1,
        "kvrelay_recommended_instances m prefill": 1,
        "kvrelay_recommended_instances m decode": 1,
        "kvrelay_instances ffn ready": 1,
        "kvrelay_expert_shard_replicas moe 0": 1,
        "kvrelay_expert_shard_replicas moe 1": 0,
    }
    assert {name: values.get(name) for name in expected} == expected
    ratio = values["kvrelay_transfer_seconds_sum"] / values["kvrelay_forecast_seconds_sum"]
    assert values["kvrelay_forecast_ratio_sum"] == pytest.approx(ratio)


@pytest.mark.parametrize(
    ("accept", "parse"),
    [("", text_string_to_metric_families), ("application/openmetrics-text", openmetrics_families)],
)
async def test_an_odd_instance_id_is_escaped_in_either_format(plane, accept, parse):
    odd = 'd "\\n} é'
    await plane.join(odd, blocks=77)
    assert (await scrape(plane, accept, parse))[f"kvrelay_free_blocks {odd}"] == 77


def test_a_striped_prompt_has_a_span_for_each_stripe():
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    s = Ring("p0", "p1", "d0")
    first, last = s.ask(tokens=1024, traceparent=m.TRACEPARENT)
    for leg, sink, end, at in ((first, last.prefill, 512, 0), (last, "d0", 1024, 10)):
        s.say(leg.prefill, m.lent(leg, end, 1024))
        s.say(
            sink, m.waiting(leg, 1024), m.arrived(leg, 0, end, at=at), m.loaded(leg, end, of=1024)
        )
    spans = Spans(provider.get_tracer("test"), lambda: False)
    for effect in s.effects:
        spans.observe(effect)

    stripes = [span for span in exporter.get_finished_spans() if span.name == "kvrelay.stripe"]
    assert [tuple(span.attributes.values()) for span in stripes] == [
        (first.prefill, 0, 512),
        (last.prefill, 512, 1024),
    ]
    assert stripes[1].start_time - stripes[0].start_time == 10_000_000
    assert {f"{span.context.trace_id:032x}" for span in stripes} == {m.TRACE_ID}


async def spans_of(folder, traceparent=m.TRACEPARENT, policy=None, **transfer):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    async with control_plane(folder, tracer=provider.get_tracer("test"), policy=policy) as plane:
        await plane.join("p0")
        await plane.join("d0")
        await plane.transfer("r1", traceparent=traceparent, **transfer)
    by_name = {}
    for span in exporter.get_finished_spans():
        by_name.setdefault(span.name.removeprefix("kvrelay."), []).append(span)
    return by_name


async def test_spans_continue_the_requests_trace_and_pulls_overlap_compute(tmp_path):
    spans = await spans_of(tmp_path)
    names = {span.context.span_id: name for name in spans for span in spans[name]}
    names[int(m.PARENT_SPAN_ID, 16)] = "gateway"
    assert {name: [names[span.parent.span_id] for span in spans[name]] for name in spans} == {
        "pair": ["gateway"],
        "transfer": ["gateway"],
        "attempt": ["transfer"],
        "prefill": ["attempt"] * 2,
        "pull": ["attempt"] * 2,
    }
    for span in (span for found in spans.values() for span in found):
        assert (span.context.trace_id, span.status.is_ok) == (int(m.TRACE_ID, 16), True)
    for prefill, pull in zip(spans["prefill"], spans["pull"], strict=True):
        assert prefill.start_time < pull.start_time < prefill.end_time < pull.end_time
    assert spans["transfer"][0].attributes["kvrelay.tokens_pulled"] == 1000


async def test_layer_spans_are_opt_in(tmp_path):
    spans = await spans_of(tmp_path, policy={"trace_layers": True})
    assert [span.attributes["kvrelay.layer"] for span in spans["layer"]] == [0, 1] * 4


async def test_a_failure_sets_the_spans_status(tmp_path):
    spans = await spans_of(tmp_path, recomputed=True)
    for (span,) in (spans["transfer"], spans["attempt"]):
        assert span.status.status_code is StatusCode.ERROR
        assert span.attributes["error.type"] == "link_failed"


async def test_a_trace_that_is_not_sampled_gets_no_spans(tmp_path):
    assert await spans_of(tmp_path, m.TRACEPARENT.removesuffix("01") + "00") == {}


async def test_logs_carry_the_ids_even_with_tracing_off(plane, caplog):
    with caplog.at_level(logging.INFO, "kvrelay_controlplane"):
        transfer_id = await plane.transfer("r1", recomputed=True, traceparent=m.TRACEPARENT)
    failed, finished = (record for record in caplog.records if hasattr(record, "transfer_id"))
    assert (failed.levelname, finished.levelname) == ("WARNING", "INFO")
    for record in (failed, finished):
        assert (record.transfer_id, record.trace_id) == (transfer_id, m.TRACE_ID)
        assert "link_failed" in record.message


async def test_completed_transfers_past_a_rate_share_a_line(plane, caplog, monkeypatch):
    sum_ups = []
    loop = SimpleNamespace(call_later=lambda _, callback: sum_ups.append(callback))
    monkeypatch.setattr(logs, "asyncio", SimpleNamespace(get_running_loop=lambda: loop))
    monkeypatch.setattr(logs, "COMPLETED_LINES_PER_SECOND", 1)
    with caplog.at_level(logging.INFO, "kvrelay_controlplane"):
        first, *_ = [await plane.transfer(f"r{number}") for number in range(3)]
        recomputed = await plane.transfer("r3", recomputed=True)
        sum_ups.pop()()
        next_second = await plane.transfer("r4")
    lines = [getattr(r, "transfer_id", r.message) for r in caplog.records if r.levelname == "INFO"]
    assert lines == [
        first,
        recomputed,
        "2 more transfers completed in the last second",
        next_second,
    ]


def exported(*histogram_suffixes):
    suffixes = {"counter": ["_total"], "gauge": [""], "histogram": histogram_suffixes}
    sidecar = SidecarMetrics()
    ExpertRelay(ExpertsConfig(), Token(), sidecar)
    text, _ = Metrics(Scenario().cluster.view, LeaderStatus("")).scrape()
    families = [*text_string_to_metric_families(text.decode()), *sidecar.registry.collect()]
    families = [family for family in families if not family.name.endswith("_created")]
    names = {family.name + suffix for family in families for suffix in suffixes[family.type]}
    return set(filter(METRIC.match, names))


def dashboard_queries():
    panels = json.loads(DASHBOARD.read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


def alert_queries():
    groups = yaml.safe_load(ALERTS.read_text())["groups"]
    return [rule["expr"] for group in groups for rule in group["rules"]]


@pytest.mark.parametrize("queries", [dashboard_queries, alert_queries])
def test_every_metric_that_is_queried_exists(queries):
    named = set(METRIC.findall(" ".join(queries())))
    assert named
    assert named - exported("_bucket", "_sum", "_count") == set()


def test_the_docs_list_every_metric():
    assert set(METRIC.findall((ROOT / "docs/observability.md").read_text())) == exported("")


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
async def test_prometheus_accepts_the_alerts_and_the_dashboards_queries(tmp_path):
    rules = [
        {"record": f"panel_{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(dashboard_queries())
    ]
    panels = tmp_path / "panels.yml"
    panels.write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    assert (await output_of("promtool", "check", "rules", ALERTS, panels)).count("SUCCESS") == 2
