"""The chart's commands as real processes on loopback, probed as the kubelet would."""

import http.client
import json
import signal
import ssl
import sys
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from kvrelay_core.address import Address, listen
from tests.cli.processes import KVRELAY, answers, running
from tests.etcd import running_etcd
from tests.project.helm_chart import render
from tests.project.helm_pods import Release
from tests.project.tools import run

LOADING = (sys.executable, "-c", "import time; time.sleep(120)")
PROBES = ("startupProbe", "livenessProbe", "readinessProbe")


def free_addresses(count):
    """That many pairs, no two ports alike."""
    with ExitStack() as held:

        def take():
            sock = held.enter_context(listen("a test", Address("127.0.0.1", 0)))
            return Address(*sock.getsockname())

        return [SimpleNamespace(listen=take(), http=take()) for _ in range(count)]


def probe(pod, name, address):
    request = pod.container[name]["httpGet"]
    if request.get("scheme") == "HTTPS":
        # The kubelet checks no certificate, and shows none.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(str(address), timeout=10, context=context)
    else:
        connection = http.client.HTTPConnection(str(address), timeout=10)
    with closing(connection):
        try:
            connection.request("GET", request["path"])
            return connection.getresponse().status
        except ConnectionError:
            return None


def moved(argv, **options):
    """The command, with other values for some of the options that it has."""
    new = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    pairs = ((word, word.partition("=")[0]) for word in argv[1:])
    return [*KVRELAY, *(f"{name}={new[name]}" if name in new else word for word, name in pairs)]


@pytest.mark.slow
@pytest.mark.parametrize("api_certificate", ["", "api"], ids=["http", "https"])
def test_a_pod_that_starts_first_and_loads_for_ever_is_alive_unready_and_joins(
    tmp_path, api_certificate
):
    values = {"tls": {"enabled": True}, "prefill": {"readinessPath": "/ready"}}
    values["service"] = {"tlsSecret": api_certificate}
    values["credentials"] = {"tenants": {"secret": "tenants"}}
    values["pools"] = {"idleTimeout": 650}
    pods = Release(render(values), tmp_path).pods
    addresses, decode, prefill = free_addresses(3)
    plane = f"localhost:{addresses.listen.port}"
    gateways = {"decode": decode.listen, "prefill": prefill.listen}

    def statuses(name, address):
        return [probe(pods[name], kind, address) for kind in PROBES]

    with ExitStack() as stack:

        def start(name, argv, **options):
            command, env = moved(argv, **options), pods[name].env
            return stack.enter_context(running(command, tmp_path / f"{name}.log", env))

        sidecars = {}
        for name, address in gateways.items():
            argv = list(pods[name].argv)
            argv[argv.index("vllm") : argv.index("serve") + 1] = LOADING
            anywhere = dict.fromkeys(("peer_listen", "kv_listen"), "127.0.0.1:0")
            here = {"listen": address, "control": plane, "advertise": "localhost"}
            sidecars[name] = start(name, argv, **here, **anywhere)
        for name, address in gateways.items():
            sidecars[name].wait_for(lambda n=name, a=address: statuses(n, a)[0], 60)
            assert statuses(name, address) == [200, 200, 503]

        control = start(
            "control", pods["control"].argv, listen=addresses.listen, http=addresses.http
        )
        control.wait_for(lambda: statuses("control", addresses.http) == [200, 200, 200], 60)
        for sidecar in sidecars.values():
            sidecar.wait_for(lambda s=sidecar: "joined the control plane" in s.output, 60)

        # As under `kubectl exec`.
        env = pods["control"].env | {"KVRELAY_CONTROL": plane}
        listed = json.loads(run(*KVRELAY, "instances", "list", "--json", env=env))
        assert {instance["id"]: instance["state"] for instance in listed} == {
            "kv-kvrelay-decode-0": "starting",
            "kv-kvrelay-prefill-0": "starting",
        }
        for process in (*sidecars.values(), control):
            assert process.stop(signal.SIGTERM) == 0


@pytest.fixture
def etcd(tmp_path):
    with running_etcd(tmp_path) as etcd:
        yield etcd


@pytest.mark.matrix
def test_a_release_moves_to_etcd_where_a_standby_is_ready_for_as_long_as_etcd_answers(
    tmp_path, etcd
):
    planes, [member] = free_addresses(3), etcd.members
    values = {"etcd": {"endpoints": [member.address]}}
    before, after = (
        Release(render(values | {"control": control}), tmp_path / control["store"]).pods["control"]
        for control in ({"store": "sqlite"}, {"store": "etcd", "replicas": 2})
    )

    def kubectl_exec(pod, addresses, *arguments):
        env = pod.env | {"KVRELAY_CONTROL": ",".join(str(each.listen) for each in addresses)}
        return run(*KVRELAY, *arguments, env=env)

    def passes(pod, at):
        return [probe(pod, kind, at.http) for kind in PROBES] == [200, 200, 200]

    with ExitStack() as stack:

        def start(pod, at):
            command = moved(pod.argv, listen=at.listen, http=at.http, advertise="127.0.0.1")
            return stack.enter_context(running(command, tmp_path / f"{at.http.port}.log", pod.env))

        single, *replicas = planes
        start(before, single).wait_for(lambda: passes(before, single), 60)
        kubectl_exec(before, [single], "policy", "set", "max_attempts=7")
        words = (*before.argv, *after.argv)
        stores = [word.removeprefix("--store=") for word in words if word.startswith("--store=")]
        kubectl_exec(before, [single], "store", "copy", *stores)

        first, _ = [start(after, at) for at in replicas]
        first.wait_for(lambda: all(passes(after, at) for at in replicas), 60)
        first.wait_for(lambda: sum(answers(f"http://{at.http}/leader") for at in replicas) == 1, 60)
        policy = json.loads(kubectl_exec(after, replicas, "policy", "get", "--json"))
        assert policy["max_attempts"] == 7
        member.signal(signal.SIGKILL)

        def readiness():
            return sorted(probe(after, "readinessProbe", at.http) for at in replicas)

        first.wait_for(lambda: readiness() == [200, 503], 60)
        assert [probe(after, "livenessProbe", at.http) for at in replicas] == [200, 200]
