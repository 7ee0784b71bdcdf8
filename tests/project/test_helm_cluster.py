"""The chart on a real Kubernetes API server: installed, upgraded from the release, rolled back."""

import base64
import json

import pytest

from tests import released
from tests.engines.processes import eventually
from tests.project.helm_chart import CHART, VALUES, namespace_peer
from tests.project.helm_cluster import running_cluster
from tests.project.tools import ROOT

pytestmark = pytest.mark.matrix

PREFILL, DECODE = "kv-kvrelay-prefill", "kv-kvrelay-decode"
LASTING = "statefulsets,secrets,persistentvolumeclaims,services"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def released_chart(tmp_path_factory):
    released.unpack(folder := tmp_path_factory.mktemp("released"))
    return folder / CHART.relative_to(ROOT)


def wait_for_pods(namespace):
    """The server checks a pod more closely than a template, and admits it by its namespace."""

    def all_exist():
        wanted = {f"{name}-{n}" for name, size in sizes(namespace).items() for n in range(size)}
        assert wanted and namespace.get("pods").keys() == wanted, namespace.kubectl("get", "events")

    eventually(all_exist, interval=0.5)


def credentials(namespace):
    secrets = namespace.get("secrets").items()
    return {name: secret["data"] for name, secret in secrets if "helm.sh" not in secret["type"]}


def identities(namespace):
    """These change if an object is deleted and made again."""
    listed = json.loads(namespace.kubectl("get", LASTING, "--output=json"))["items"]
    return {each["metadata"]["uid"] for each in listed if "helm.sh" not in each.get("type", "")}


def templates(namespace):
    return {name: each["spec"]["template"] for name, each in namespace.get("statefulsets").items()}


def sizes(namespace):
    return {name: each["spec"]["replicas"] for name, each in namespace.get("statefulsets").items()}


def wait_for_first_pod(namespace, pool, liveness_path):
    """That path tells a pod of today's chart from one of the released chart."""

    def exists():
        assert (pod := namespace.get("pods").get(f"{pool}-0"))
        assert pod["spec"]["containers"][0]["livenessProbe"]["httpGet"]["path"] == liveness_path

    eventually(exists, interval=0.5)


@pytest.mark.parametrize("name", VALUES)
def test_the_server_accepts_the_objects_and_admits_the_pods(cluster, name):
    # RDMA needs the host's network and IPC_LOCK.
    standard = "privileged" if name == "rdma" else "restricted"
    namespace = cluster.namespace(f"install-{name}", standard)
    if name == "rdma":
        namespace.kubectl("create", "serviceaccount", VALUES[name]["serviceAccount"]["existing"])
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
        cluster.create(runtime | {"metadata": {"name": "nvidia"}})
    namespace.helm("install", "kv", CHART, values=VALUES[name])
    wait_for_pods(namespace)


def test_the_server_would_refuse_a_pod_with_privileges(cluster):
    namespace = cluster.namespace("planted")
    values = {"decode": {"securityContext": {"allowPrivilegeEscalation": True}}}
    with pytest.raises(AssertionError, match="would violate PodSecurity"):
        namespace.helm("install", "kv", CHART, values=values)

    def is_refused():
        assert "violates PodSecurity" in namespace.kubectl("get", "events")

    eventually(is_refused, interval=0.5)
    assert f"{DECODE}-0" not in namespace.get("pods")


@pytest.mark.parametrize(
    ("name", "reuse"), [("default", False), ("default", True), ("production", True)]
)
def test_the_release_upgrades_in_place_and_rolls_back(cluster, released_chart, name, reuse):
    namespace = cluster.namespace(f"upgrade-{name}-{reuse}".lower())
    namespace.helm("install", "kv", released_chart, values=VALUES[name])
    if autoscaled := bool(namespace.get("scaledobjects")):
        namespace.kubectl("scale", "statefulset", PREFILL, "--replicas=5")  # As KEDA would.
    wait_for_pods(namespace)

    def lasting():
        return credentials(namespace), identities(namespace), sizes(namespace)

    before, old_templates = lasting(), templates(namespace)
    assert all(before)
    wait_for_first_pod(namespace, DECODE, "/metrics")

    # With --reuse-values, today's templates get the released chart's defaults too.
    if reuse:
        namespace.helm("upgrade", "kv", CHART, "--reuse-values")
    else:
        namespace.helm("upgrade", "kv", CHART, values=VALUES[name])
    wait_for_first_pod(namespace, DECODE, "/live")
    wait_for_pods(namespace)
    assert lasting() == before

    if autoscaled:  # `helm rollback` would also bring back the pool's first size.
        namespace.helm("upgrade", "kv", released_chart, values=VALUES[name])
    else:
        namespace.helm("rollback", "kv", "1")
    assert templates(namespace) == old_templates
    wait_for_first_pod(namespace, DECODE, "/metrics")
    assert lasting() == before


def test_an_upgrade_from_the_release_can_turn_on_what_it_lacked(cluster, released_chart):
    namespace = cluster.namespace("additions")
    namespace.helm("install", "kv", released_chart)
    additions = {
        "httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}]},
        "inferencePool": {"enabled": True},
        "networkPolicy": {"gateways": [namespace_peer("gateways")]},
        "credentials": {"tenants": {"secret": "tenants"}},
    }
    namespace.helm("upgrade", "kv", CHART, "--reuse-values", values=additions)
    [route], [pool] = namespace.get("httproutes").values(), namespace.get("inferencepools").values()
    [rule] = route["spec"]["rules"]
    assert [match["path"]["value"] for match in rule["matches"]] == ["/v1"]
    labels = ",".join(map("=".join, pool["spec"]["selector"]["matchLabels"].items()))
    for pool in (DECODE, PREFILL):  # The upgrade replaces their pods, which are gone for a moment.
        wait_for_first_pod(namespace, pool, "/live")
    wait_for_pods(namespace)
    selected = namespace.kubectl("get", "pods", f"--selector={labels}", "--output=name").split()
    assert selected == [f"pod/{DECODE}-0", f"pod/{PREFILL}-0"]


def test_a_rotated_token_outlasts_an_upgrade_and_restarts_no_pod(cluster):
    namespace = cluster.namespace("rotation")
    namespace.helm("install", "kv", CHART, values=VALUES["production"])
    before = templates(namespace)
    old = base64.b64decode(credentials(namespace)["kv-kvrelay"]["cluster_token"])
    both = base64.b64encode(old + b"\nthe-next-token\n").decode()
    patch = json.dumps({"data": {"cluster_token": both}})
    namespace.kubectl("patch", "secret", "kv-kvrelay", f"--patch={patch}")
    namespace.helm("upgrade", "kv", CHART, "--reuse-values")
    assert credentials(namespace)["kv-kvrelay"]["cluster_token"] == both
    assert templates(namespace) == before
