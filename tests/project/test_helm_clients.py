"""How clients reach the chart's sidecars: routes, idle connections, HTTPS and tenants."""

import pytest

from tests.project.helm_chart import VALUES, of_kind, render, rendered, selects
from tests.project.helm_pods import Release, configured

pytestmark = pytest.mark.slow

ENGINES = ("prefill", "decode")
ROUTE = {"httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}]}}
OPEN = {"networkPolicy": {"enabled": False}}


def only(objects, kind, name="kv-kvrelay"):
    [found] = (each for each in of_kind(objects, kind) if each["metadata"]["name"] == name)
    return found["spec"]


def test_the_route_leads_v1_to_the_service_with_no_timeout():
    assert not of_kind(rendered("default"), "HTTPRoute")
    objects = render(ROUTE | OPEN | {"service": {"port": 80}})
    assert not of_kind(objects, "InferencePool")
    [port] = only(objects, "Service")["ports"]
    assert only(objects, "HTTPRoute") == {
        "parentRefs": [{"name": "public"}],
        "rules": [
            {
                "matches": [{"path": {"type": "PathPrefix", "value": "/v1"}}],
                "backendRefs": [{"name": "kv-kvrelay", "port": port["port"]}],
                "timeouts": {"request": "0s"},
            }
        ],
    }


def test_with_a_pool_the_route_leads_to_the_sidecars_client_port(tmp_path):
    release = configured("gateway", tmp_path)
    route = only(release.objects, "HTTPRoute")
    [rule] = route["rules"]
    assert route["hostnames"] == VALUES["gateway"]["httpRoute"]["hostnames"]
    assert [match["path"]["value"] for match in rule["matches"]] == ["/v1", "/invocations"]
    assert rule["timeouts"] == {"request": "0s"}
    [backend] = rule["backendRefs"]
    [whole] = of_kind(release.objects, backend["kind"])
    assert whole["apiVersion"] == f"{backend['group']}/v1"
    pool = only(release.objects, "InferencePool", backend["name"])
    picker = {"name": "picker", "port": {"number": 9002}, "failureMode": "FailOpen"}
    assert pool["endpointPickerRef"] == picker
    chosen = {name for name, pod in release.pods.items() if selects(pool["selector"], pod.labels)}
    assert chosen == set(ENGINES) and "ffn" in release.pods
    for name in chosen:
        assert pool["targetPorts"] == [{"number": release.pods[name].config.listen.port}]


@pytest.mark.parametrize(("name", "seconds"), [("default", [30, 30]), ("gateway", [900, 650])])
def test_behind_a_gateway_idle_connections_outlast_a_cloud_load_balancers(tmp_path, name, seconds):
    pods = configured(name, tmp_path).pods
    assert [pods[engine].config.idle_timeout for engine in ENGINES] == seconds


@pytest.mark.parametrize(
    "values",
    [
        {"service": {"tlsSecret": "api"}},
        {"vllmArgs": ["--ssl-certfile", "/tls/crt", "--ssl-keyfile", "/tls/key"]},
        {"pools": {"vllmArgs": ["--ssl_certfile=/tls/both.pem"]}},
    ],
)
def test_with_a_certificate_all_that_calls_the_client_port_uses_https(tmp_path, values):
    objects = render(values | OPEN | {"podMonitor": {"enabled": True}, "ffn": {"enabled": True}})
    assert only(objects, "Service")["ports"][0]["appProtocol"] == "https"
    for name, pod in Release(objects, tmp_path).pods.items():
        probes = [value["httpGet"] for key, value in pod.container.items() if "Probe" in key]
        [scrape] = only(objects, "PodMonitor", f"kv-kvrelay-{pod.argv[1]}")["podMetricsEndpoints"]
        schemes = {request.get("scheme", "http").lower() for request in (*probes, scrape)}
        assert schemes == {"https" if name in ENGINES else "http"}
        assert scrape.get("tlsConfig") == (
            {"insecureSkipVerify": True} if name in ENGINES else None
        )


def test_prometheus_can_be_told_to_check_the_sidecars_certificate():
    monitor = only(rendered("gateway"), "PodMonitor", "kv-kvrelay-sidecar")
    assert monitor["podMetricsEndpoints"][0]["tlsConfig"] == {"serverName": "llm.example"}


def test_only_sidecars_get_the_tenants_and_the_clients_certificate(tmp_path):
    for name, pod in configured("gateway", tmp_path).pods.items():
        files = {file.name for file in (pod.folder / "credentials").iterdir()}
        theirs = {"tenants.yaml", "api.crt", "api.key"}
        assert files & theirs == (theirs if name in ENGINES else set())
        assert ("KVRELAY_TENANTS_FILE" in pod.env) == (name in ENGINES)
    [generated] = of_kind(rendered("default"), "Secret")
    assert generated["data"].keys() == {"cluster_token", "admin_token", "api_key"}
