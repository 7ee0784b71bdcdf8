"""The values that the chart takes, and those that it refuses."""

import json
import re
import tomllib
from dataclasses import asdict

import pytest
import yaml

from kvrelay_controlplane.base.policy import Policy, PolicyError
from tests.project.helm_chart import CHART, VALUES, helm, of_kind, render
from tests.project.tools import ROOT

ETCD = {"endpoints": ["etcd:2379"]}
SCALED = {"autoscaling": {"enabled": True}}
KEDA = {"keda": {"prometheus": "http://prometheus"}}


@pytest.mark.slow
@pytest.mark.parametrize("name", VALUES)
def test_the_chart_passes_helm_lint(name):
    result = helm("lint", "--strict", values=VALUES[name])
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_chart_deploys_this_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["version"]


def test_the_schema_has_every_field_of_the_policy_with_its_range():
    control = json.loads((CHART / "values.schema.json").read_text())["properties"]["control"]
    fields = control["properties"]["policy"]["properties"]
    assert set(fields) == set(asdict(Policy()))
    lenient = Policy(silence_timeout=0.2, stall_timeout=3600)
    for name, field in fields.items():
        for limit, step in (("minimum", -0.01), ("maximum", 0.01)):
            if limit in field:
                lenient.changed({name: field[limit]})
                with pytest.raises(PolicyError, match=name):
                    lenient.changed({name: field[limit] + step})


@pytest.mark.slow
def test_the_manuals_examples_render():
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S)
    assert examples
    for example in examples:
        assert of_kind(render(yaml.safe_load(example)), "StatefulSet")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "reasons"),
    [
        ({"control": {"replicas": 2}}, ["SQLite serves exactly one control plane"]),
        ({"control": {"replicas": 2}, "etcd": ETCD}, ["set control.store=etcd"]),
        ({"control": {"store": "etcd"}}, ["needs etcd.endpoints"]),
        (
            {"etcd": ETCD | {"user": "u", "clientCertificateSecret": "c"}},
            ["etcd.user and etcd.password.secret go together", "needs etcd.ca.secret"],
        ),
        (
            {"tls": {"secret": "s", "issuerRef": {"name": "i"}}},
            ["two sources of one certificate", "without tls.enabled"],
        ),
        (
            {"credentials": {"adminToken": {"key": "cluster_token"}}, "transport": "nixl"},
            ["credentials.adminToken must differ", "needs insecure=true"],
        ),
        (
            {"vllmArgs": ["-tp", 2, "--data_parallel_size=2", "--port=1", "--api-key=k"]},
            ["have -tp: set", "have --data-parallel-size: set", "--port, which", "use credentials"],
        ),
        (
            {"httpRoute": {"enabled": True}, "pools": {"sidecarArgs": ["--idle-timeout=5"]}},
            ["must name a Gateway", "networkPolicy.gateways", "cannot have --idle-timeout"],
        ),
        (
            {"inferencePool": {"enabled": True}, "decode": {"vllmArgs": ["--ssl-certfile=c"]}},
            ["networkPolicy.gateways", "--ssl-certfile to both or neither"],
        ),
        (
            {
                "service": {"tlsSecret": "api"},
                "vllmArgs": ["--ssl-keyfile=k", "--ssl-cert-reqs", 2],
            },
            ["--ssl-keyfile beside service.tlsSecret", "probes show no certificate"],
        ),
        ({"decode": {"vllmArgs": ["--max-model-len 4096"]}}, ["one word per item"]),
        (
            {"pools": {"sidecarArgs": ["--listen=:1"]}, "control": {"env": {"KVRELAY_STORE": "x"}}},
            ["sidecarArgs cannot have --listen", "env cannot set KVRELAY_STORE"],
        ),
        ({"ffn": {"enabled": True, "tensorParallel": 3}}, ["has 3 shards", "raise ffn.replicas"]),
        (
            {"ffn": {"enabled": True, "replicas": 9, "pipelineParallel": 3} | SCALED} | KEDA,
            ["raise ffn.autoscaling.minReplicas"],
        ),
        (
            {
                "decode": {"autoscaling": {"enabled": True, "minReplicas": 9}},
                "control": {"policy": {"rebalance": True}},
            },
            ["needs keda.prometheus", "above its maxReplicas", "control.policy.rebalance"],
        ),
        (
            {"podMonitor": {"enabled": True}, "prefill": {"hostNetwork": True}},
            ["networkPolicy.monitoring", "networkPolicy.otherMembers"],
        ),
        (
            {"modelCache": {"volume": {"emptyDir": {}}, "perPodSize": "1Gi"}}
            | {"fullnameOverride": "7b.chat"},
            ["two places for one cache", "cannot name a Service"],
        ),
        (
            {"model": "--help", "vllmArgs": "--dtype half", "etcd": {"endpoints": ["http://e:1"]}},
            ["/model", "/vllmArgs", "/etcd/endpoints/0"],
        ),
        (
            {"decode": {"replica": 2}, "control": {"replicas": 0, "policy": {"overlapp": "none"}}},
            ["replica'", "/control/replicas", "overlapp"],
        ),
    ],
)
def test_bad_values_are_refused_with_each_reason(values, reasons):
    result = helm("template", "kv", values=values)
    assert (result.returncode, result.stdout) == (1, "")
    assert [reason for reason in reasons if reason not in result.stderr] == [], result.stderr
