"""The alerts and the dashboard, evaluated by Prometheus over several releases at once."""

import json
import re

import pytest
import yaml

from tests.project.tools import ROOT, program, run

ALERTS = ROOT / "deploy/prometheus/alerts.yml"
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]

WELL = 'namespace="a", release="one"'
UNWELL = ['namespace="a", release="two"', 'namespace="b", release="one"']
UNLABELLED = 'namespace="", release=""'
CONTROL, SIDECAR = 'up{job="kvrelay-control"}', 'up{job="kvrelay-sidecar"}'
READY = 'kvrelay_instances{state="ready", role="decode"}'

# An alert, and for each series its values in a release that is well and in one that is not. The
# first is large enough to hide the second in any total. "0+5" starts at 0 and rises by 5 a minute.
CASES = [
    ("ControlPlaneDown", {CONTROL: ("1", "0")}),
    ("ControlPlaneDown", {CONTROL: ("1", None), SIDECAR: ("1", "1")}),
    ("NoLeader", {"kvrelay_leader{}": ("1", "0")}),
    ("NoReadyInstance", {READY: ("9", "0")}),
    ("InstanceSilent", {'kvrelay_instances{state="silent"}': ("0", "1")}),
    ("TooFewInstances", {READY: ("9", "1"), "kvrelay_recommended_instances{}": ("2", "2")}),
    (
        "ServerErrors",
        {
            'kvrelay_sidecar_requests_total{status="200"}': ("0+9000", "0+5"),
            'kvrelay_sidecar_requests_total{status="503"}': ("0", "0+5"),
        },
    ),
    (
        "TransfersFallingBack",
        {
            'kvrelay_transfers_total{state="completed"}': ("0+9000", "0+5"),
            'kvrelay_transfers_total{state="failed"}': ("0", "0+5"),
        },
    ),
    (
        "EngineMetricsMissing",
        {
            "kvrelay_sidecar_engine_metrics_up{}": ("0", "0"),
            "kvrelay_sidecar_engine_ready{}": ("0", "1"),
        },
    ),
]


def series(name, release, values):
    return {"series": name.replace("{", f"{{{release}, "), "values": f"{values}x45"}


def evaluate(folder, inputs, query, expected):
    """Fail unless the query gives a value for each set of labels in `expected`, and no others."""
    samples = [{"labels": f"{{{labels}}}", "value": value} for labels, value in expected.items()]
    check = {"expr": query, "eval_time": "40m", "exp_samples": samples}
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    (folder / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [test]}))
    run(program("promtool"), "test", "rules", folder / "test.yml")


def firing(alert):
    alerts = f'ALERTS{{alertname="Kvrelay{alert}", alertstate="firing"}}'
    return f"count by (namespace, release) ({alerts})"


@pytest.mark.slow
@pytest.mark.parametrize(("alert", "values"), CASES, ids=[alert for alert, _ in CASES])
def test_a_release_that_is_well_silences_no_other(tmp_path, alert, values):
    inputs = [series(name, WELL, well) for name, (well, _) in values.items()]
    for release in (*UNWELL, UNLABELLED):
        inputs += [series(name, release, bad) for name, (_, bad) in values.items() if bad]
    evaluate(tmp_path, inputs, firing(alert), dict.fromkeys([*UNWELL, ""], 1))


@pytest.mark.slow
def test_a_prometheus_that_scrapes_no_release_says_so(tmp_path):
    others = [series('up{job="node"}', WELL, "1")]
    evaluate(tmp_path, others, firing("ControlPlaneDown"), {"": 1})


def test_no_alert_adds_releases_together():
    rules = [
        rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]
    ]
    aggregation = re.compile(r"\b(?:sum|min|max|avg|count|group)\b(?: by \((.*?)\))?")
    kept = [labels for rule in rules for labels in aggregation.findall(rule["expr"])]
    assert kept and all({"namespace", "release"} <= set(labels.split(", ")) for labels in kept)


def test_every_panel_shows_only_the_chosen_release():
    assert {"namespace", "release"} <= {each["name"] for each in DASHBOARD["templating"]["list"]}
    for query in QUERIES:
        matchers = re.findall(r"\b(?:kvrelay_|process_|vllm:)\w+(\{.*?\})?", query)
        assert matchers, query
        assert all('namespace="$namespace", release="$release"' in each for each in matchers), query


@pytest.mark.slow
@pytest.mark.parametrize("histogram", ["time_to_first_token", "token_gap"])
@pytest.mark.parametrize(("namespace", "release"), [("a", "two"), ("", "")])
def test_the_dashboard_shows_what_clients_see(tmp_path, histogram, namespace, release):
    name = f"kvrelay_sidecar_{histogram}_seconds_bucket"
    chosen = f'namespace="{namespace}", release="{release}"'
    # In the chosen release every observation is from 1 to 3 s, and in the other it is under 1 s.
    inputs = [
        series(f'{name}{{tenant="", le="{bound}"}}', labels, values)
        for labels, under_one in ((chosen, "0"), (WELL, "0+60"))
        for bound, values in (("1", under_one), ("3", "0+60"), ("+Inf", "0+60"))
    ]
    [median] = [query for query in QUERIES if name in query and "quantile(0.5," in query]
    for variable, value in {
        "namespace": namespace,
        "release": release,
        "__rate_interval": "5m",
    }.items():
        median = median.replace(f"${variable}", value)
    evaluate(tmp_path, inputs, median, {"": 2})
