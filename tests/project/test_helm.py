"""The rendered chart, held against what the real commands make of their arguments."""

import re
import ssl
from contextlib import suppress
from functools import cache

import pytest

from kvrelay.v1.types_pb2 import OVERLAP_CHUNK, Role
from kvrelay_controlplane.base.policy import Policy
from kvrelay_controlplane.shell.telemetry.gauges import ClusterGauges
from kvrelay_core.address import Address
from kvrelay_core.parallelism import Parallelism
from kvrelay_experts.worker.metrics import Metrics as WorkerMetrics
from kvrelay_sidecar import listeners
from tests.controlplane.scenario import Scenario
from tests.project.helm_chart import AWKWARD, NAMESPACE, VALUES, of_kind, selects
from tests.project.helm_pods import POD_IP, configure, configured, expand
from tests.project.tools import ROOT

pytestmark = pytest.mark.slow

ENGINES = ("prefill", "decode")
each_release = pytest.mark.parametrize("name", VALUES)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return cache(lambda name: configured(name, tmp_path_factory.mktemp(name)))


def members(release):
    return {component: pod for component, pod in release.pods.items() if component != "control"}


def listening(pod):
    """The ports that the command opens, by the name that the pod should give each."""
    config = pod.config
    if pod.argv[1] == "sidecar":
        kv = {f"kv-{rank}": config.kv_listen.port + rank for rank in range(config.ranks)}
        return {"http": config.listen.port, "peer": config.peer_listen.port, **kv}
    own = "grpc" if pod.argv[1] == "control" else "calls"
    return {own: config.listen.port, "http": config.http.port}


def test_the_commands_get_the_values(release):
    pods = release("production").pods
    assert pods.keys() == {"control", *ENGINES, "ffn"}
    policy = Policy().changed(pods["control"].config.policy)
    assert (policy.min_remote_tokens, policy.stall_timeout) == (2_000_000, 7.5)
    assert (policy.overlap, policy.checksum, policy.trace_layers) == (OVERLAP_CHUNK, True, False)
    for name, sizes in (("prefill", Parallelism(tp=2, pp=2)), ("decode", Parallelism(dp=2))):
        config = pods[name].config
        assert config.role == Role.Value(f"ROLE_{name.upper()}")
        assert Parallelism.of(config.engine_command[2:]) == sizes
        assert pods[name].container["resources"]["limits"] == {"nvidia.com/gpu": sizes.ranks}
        assert config.experts.micro_batches == 2
        assert "--enforce-eager" in config.engine_command
        assert config.engine_command[-2:] == ("--max-model-len", "1048576")
    assert (pods["ffn"].config.stages, pods["ffn"].config.slices) == (2, 1)
    assert pods["ffn"].container["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert [pods[name].env["A"] + pods[name].env["B"] for name in ENGINES] == [
        "sharedshared",
        "sharedown",
    ]
    assert pods["control"].container["image"] == "registry.example/kvrelay:small"
    assert pods["decode"].container["image"] == f"registry.example/kvrelay@sha256:{'0' * 64}"


@pytest.mark.parametrize(
    ("component", "old", "new", "complaint"),
    [
        ("control", "--http=", "--page=", "No such option"),
        ("control", "KVRELAY_ADMIN_TOKEN_FILE", "UNUSED", "no credential"),
        ("control", "KVRELAY_ETCD_USER", "KVRELAY_ETCD_USERNAME", "KVRELAY_ETCD_USER"),
        ("decode", "--role=decode", "--role=encode", "not one of"),
        ("decode", "--ranks=2", "--ranks=3", "--ranks says 3"),
        ("decode", "KVRELAY_API_KEY_FILE", "UNUSED", "no credential"),
        ("decode", "credentials/tls.key", "credentials/tls.pem", "cannot load"),
        ("decode", "--max-model-len", "--uds", "the engine's --uds"),
        ("ffn", "--drain-timeout=", "--drain=", "No such option"),
        ("ffn", "KVRELAY_CLUSTER_TOKEN_FILE", "KVRELAY_TOKEN_FILE", "nothing reads"),
    ],
)
def test_a_planted_mistake_is_caught(release, component, old, new, complaint):
    pod = release("production").pods[component]
    argv = [word.replace(old, new) for word in pod.argv]
    env = {key.replace(old, new): value.replace(old, new) for key, value in pod.env.items()}
    with pytest.raises(Exception, match=complaint):
        configure(argv, env)


def test_users_words_arrive_unchanged(release):
    assert expand("$(A) $$(A) $(B) $$ $", {"A": "a"}) == "a $(A) $(B) $ $"
    pods, model = members(release("awkward")), VALUES["awkward"]["model"]
    assert pods["ffn"].config.model == pods["decode"].config.engine_command[2] == model
    for words in (pods["ffn"].config.vllm_args, pods["decode"].config.engine_command):
        assert list(words[-len(AWKWARD) :]) == AWKWARD
    for pod in pods.values():
        assert [pod.env[f"V{n}"] for n in range(len(AWKWARD))] == AWKWARD


@each_release
def test_a_pod_has_only_the_credentials_and_privileges_that_it_needs(release, name):
    for component, pod in release(name).pods.items():
        files = {file.name for file in (pod.folder / "credentials").iterdir()}
        own = {"control": {"admin_token"}, "ffn": set()}.get(component, {"api_key"})
        assert files & {"cluster_token", "admin_token", "api_key"} == {"cluster_token", *own}
        assert component == "control" or not any("etcd" in file for file in files)
        # The kubelet never updates a file that is mounted by itself.
        assert not any("subPath" in mount for mount in pod.container["volumeMounts"])
        assert pod.spec["enableServiceLinks"] is pod.spec["automountServiceAccountToken"] is False
        user = pod.spec["securityContext"]["runAsUser"]
        assert f"\nUSER {user}\n" in (ROOT / "deploy/Dockerfile").read_text()
        assert pod.container["securityContext"]["capabilities"]["drop"] == ["ALL"]


@each_release
def test_ports_and_probes_are_those_that_the_commands_serve(release, name):
    objects = release(name).objects
    for pod in release(name).pods.values():
        assert pod.ports == listening(pod)
        assert pod.config.listen.host == ("::" if VALUES[name].get("ipv6") else "0.0.0.0")
        if pod.argv[1] == "sidecar":
            https = any(word.startswith("--ssl-certfile") for word in pod.config.engine_command)
            for probe in ("startupProbe", "livenessProbe"):
                assert pod.container[probe]["httpGet"]["path"] == "/live"
        else:
            https = pod.argv[1] == "control" and pod.config.credentials.tls
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            request = pod.container[probe]["httpGet"]
            assert request["port"] == "http"
            assert request.get("scheme", "HTTP") == ("HTTPS" if https else "HTTP")
        for service in of_kind(objects, "Service"):
            if selects({"matchLabels": service["spec"]["selector"]}, pod.labels):
                assert {port["targetPort"] for port in service["spec"]["ports"]} <= set(pod.ports)


def test_an_ffn_workers_probes_name_its_routes(release):
    # Read and not run, since a worker imports vLLM. test_helm_running.py asks the other commands.
    source = "".join(f.read_text() for f in (ROOT / "experts/kvrelay_experts/worker").glob("*.py"))
    container = release("production").pods["ffn"].container
    paths = {probe["httpGet"]["path"] for key, probe in container.items() if key.endswith("Probe")}
    assert paths == set(re.findall(r'web\.get\("(/\w+)"', source))


@each_release
def test_the_clients_service_selects_the_sidecars(release, name):
    (spec,) = (
        service["spec"]
        for service in of_kind(release(name).objects, "Service")
        if "clusterIP" not in service["spec"]
    )
    pods, selector = release(name).pods, {"matchLabels": spec["selector"]}
    assert {key for key, pod in pods.items() if selects(selector, pod.labels)} == set(ENGINES)


@each_release
def test_a_drain_ends_before_the_grace_period(release, name):
    for pod in members(release(name)).values():
        hook = pod.container.get("lifecycle", {}).get("preStop", {"sleep": {"seconds": 0}})
        needed = hook["sleep"]["seconds"] + pod.config.drain_timeout
        assert pod.spec["terminationGracePeriodSeconds"] >= needed + 10


def dns_name(release, name, pod, ordinal=0):
    """What the cluster's DNS calls the pod, even while it is not ready."""
    governor = pod.workload["spec"]["serviceName"]
    services = of_kind(release.objects, "Service")
    (spec,) = (found["spec"] for found in services if found["metadata"]["name"] == governor)
    assert spec["clusterIP"] == "None" and spec["publishNotReadyAddresses"]
    assert selects({"matchLabels": spec["selector"]}, pod.labels)
    domain = VALUES[name].get("clusterDomain", "cluster.local")
    return f"{pod.workload['metadata']['name']}-{ordinal}.{governor}.{NAMESPACE}.svc.{domain}"


@each_release
def test_members_have_lasting_ids_and_addresses_that_resolve(release, name):
    control = release(name).pods["control"]
    planes = ",".join(
        str(Address(dns_name(release(name), name, control, ordinal), control.ports["grpc"]))
        for ordinal in range(control.workload["spec"]["replicas"])
    )
    assert control.env["KVRELAY_CONTROL"] == planes
    for pod in members(release(name)).values():
        assert f"--control={planes}" in pod.argv
        assert pod.config.instance_id == pod.name
        # A controller's revision label is this name and 11 more characters, within 63.
        assert len(pod.workload["metadata"]["name"]) <= 52
        own = dns_name(release(name), name, pod) if pod.config.credentials.tls else POD_IP
        assert pod.config.advertise == own


def handshake(client_tls, server_tls, host):
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    context = client_tls.client_context()
    context.verify_flags |= ssl.VERIFY_X509_STRICT  # The default from Python 3.13.
    client = context.wrap_bio(back, there, server_hostname=host)
    server = server_tls.server_context().wrap_bio(there, back, server_side=True)
    for end in (client, server):
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    client.do_handshake()
    server.do_handshake()


def test_the_generated_certificate_passes_the_host_name_checks(release):
    pods = release("production").pods
    decode, prefill = pods["decode"].config, pods["prefill"].config
    kv = Address.parse(listeners.connector_config(prefill, "").kv_advertise)
    reached = [
        *(("control", plane.host) for plane in decode.control),
        ("prefill", kv.host),
        ("prefill", listeners.reached_at(prefill, prefill.peer_listen).host),
        ("ffn", pods["ffn"].config.advertise),
    ]
    for component, host in reached:
        handshake(decode.credentials.tls, pods[component].config.credentials.tls, host)
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        handshake(decode.credentials.tls, prefill.credentials.tls, POD_IP)


def allowed(release, direction, pod, port, namespace=NAMESPACE, labels=None):
    """Whether the policies let `pod` talk on `port` with a pod of that namespace and labels."""

    def matches(peer):
        spaces = peer.get("namespaceSelector")
        there = {"kubernetes.io/metadata.name": namespace}
        in_namespace = namespace == NAMESPACE if spaces is None else selects(spaces, there)
        chosen = selects(peer.get("podSelector", {}), labels or {})
        return "ipBlock" not in peer and in_namespace and chosen

    def admits(rule):
        peers, ports = rule.get("from" if direction == "ingress" else "to"), rule.get("ports")
        tcp = [entry.get("port", port) for entry in ports or () if entry["protocol"] == "TCP"]
        return (not peers or any(map(matches, peers))) and (not ports or port in tcp)

    specs = [
        spec
        for spec in (policy["spec"] for policy in of_kind(release.objects, "NetworkPolicy"))
        if selects(spec["podSelector"], pod.labels) and direction.title() in spec["policyTypes"]
    ]
    return not specs or any(admits(rule) for spec in specs for rule in spec[direction])


@pytest.mark.parametrize("name", ["default", "production", "rdma"])
def test_the_network_policies_admit_members_and_no_stranger(release, name):
    release = release(name)
    for component, server in release.pods.items():
        callers = release.pods if component == "control" else ENGINES
        ports = [port for use, port in listening(server).items() if use != "http"]
        for port in ports:
            for caller in map(release.pods.get, callers):
                assert allowed(release, "ingress", server, port, labels=caller.labels)
                assert allowed(release, "egress", caller, port, labels=server.labels)
            assert not allowed(release, "ingress", server, port)
            assert not allowed(release, "ingress", server, port, "elsewhere", server.labels)
        assert not allowed(release, "ingress", server, server.ports["http"], "elsewhere")
    prefill, decode = (release.pods[component] for component in ENGINES)
    any_port = allowed(release, "ingress", prefill, 45678, labels=decode.labels)
    assert any_port == (prefill.config.transport == "nixl")


def open_to(release, namespace):
    return {
        f"{component} {use}"
        for component, pod in release.pods.items()
        for use, port in listening(pod).items()
        if allowed(release, "ingress", pod, port, namespace)
    }


def test_the_network_policies_admit_each_outsider_to_its_own_ports(release):
    assert open_to(release("gateway"), "gateways") == {"prefill http", "decode http"}
    release = release("production")
    assert open_to(release, "apps") == {"prefill http", "decode http"}
    assert open_to(release, "operators") == {"control grpc", "control http"}
    assert open_to(release, "monitoring") == {f"{component} http" for component in release.pods}
    for component, pod in release.pods.items():
        reached = {p for p in (22, 53, 443, 2379, 2479) if allowed(release, "egress", pod, p, "x")}
        assert reached == ({53, 443, 2379, 2479} if component == "control" else {53, 443})


def test_each_pod_has_one_budget_and_one_scrape_job(release):
    release = release("production")
    jobs = (ROOT / "deploy/prometheus/prometheus.yml").read_text()
    for pod in release.pods.values():
        (_,), (monitor,) = (
            [
                o
                for o in of_kind(release.objects, kind)
                if selects(o["spec"]["selector"], pod.labels)
            ]
            for kind in ("PodDisruptionBudget", "PodMonitor")
        )
        (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
        assert endpoint["port"] in pod.ports
        labels = {rule["targetLabel"]: rule["replacement"] for rule in endpoint["relabelings"]}
        assert f"job_name: {labels['job']}\n" in jobs
        assert labels["release"] == pod.labels["app.kubernetes.io/instance"]
        if pod.argv[1] == "control":
            token = release.secret(**endpoint["authorization"]["credentials"])
            assert pod.config.admin_token.admits(token.decode())
            tls = pod.config.credentials.tls
            assert release.secret(**endpoint["tlsConfig"]["ca"]["secret"]) == tls.ca.read_bytes()
            handshake(tls, tls, endpoint["tlsConfig"]["serverName"])


def test_autoscaling_queries_series_that_exist(release):
    release = release("production")
    gauges = ClusterGauges(Scenario("p0", "d0").cluster.view)
    samples = {
        "control": [s for f in gauges.collect() for s in f.samples],
        "ffn": [s for f in WorkerMetrics().registry.collect() for s in f.samples],
    }
    thresholds = {}
    for scaled in of_kind(release.objects, "ScaledObject"):
        component = scaled["metadata"]["labels"]["app.kubernetes.io/component"]
        workload = release.pods[component].workload
        assert scaled["spec"]["scaleTargetRef"]["name"] == workload["metadata"]["name"]
        assert "replicas" not in workload["spec"]
        (trigger,) = scaled["spec"]["triggers"]
        ((metric, matchers),) = re.findall(r"(\w+)\{(.*?)\}", trigger["metadata"]["query"])
        labels = dict(re.findall(r'(\w+)=~?"(.*?)"', matchers))
        assert labels.pop("namespace") == NAMESPACE
        pattern = labels.pop("pod")
        (source,) = (key for key, pod in release.pods.items() if re.fullmatch(pattern, pod.name))
        assert labels.get("role", "ffn") == component
        assert any(s.name == metric and labels.items() <= s.labels.items() for s in samples[source])
        thresholds[component] = float(trigger["metadata"]["threshold"])
    assert thresholds == {"prefill": 1, "decode": 2, "ffn": 0.7}
