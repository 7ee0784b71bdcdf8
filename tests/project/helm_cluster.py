"""A real Kubernetes API server on loopback, with the controllers that make a StatefulSet's pods.

There is no kubelet, so no pod starts. The kinds of other projects exist, but have no schema.
"""

import json
import secrets
import signal
import subprocess
from contextlib import ExitStack, contextmanager

from tests.certificates import issue_certificates
from tests.engines.processes import Process, eventually, free_port
from tests.etcd import running_etcd
from tests.project.tools import program, run

OTHER_KINDS = {
    "Certificate": "cert-manager.io/v1",
    "HTTPRoute": "gateway.networking.k8s.io/v1",
    "InferencePool": "inference.networking.k8s.io/v1",
    "PodMonitor": "monitoring.coreos.com/v1",
    "ScaledObject": "keda.sh/v1alpha1",
}


class _Program(Process):
    launcher = ()


class Cluster:
    def __init__(self, kubeconfig):
        self._kubeconfig = f"--kubeconfig={kubeconfig}"
        self._kubectl = (program("kubectl"), self._kubeconfig, f"--cache-dir={kubeconfig}.cache")

    def kubectl(self, *arguments, **options):
        return run(*self._kubectl, *arguments, **options)

    def create(self, *objects):
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("create", "--filename=-", input=json.dumps(listed))

    def namespace(self, name, standard="restricted"):
        """A new namespace, which admits only pods that meet that Pod Security Standard."""
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": standard}}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        return Namespace(self, name)

    def helm(self, *arguments, values=None):
        command = (program("helm"), self._kubeconfig, *arguments)
        if values is not None:
            command += ("--values=-",)
        result = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
        # The server only warns of an unknown field or a deprecated one.
        assert (result.returncode, result.stderr) == (0, ""), result.stderr
        return result.stdout


class Namespace:
    def __init__(self, cluster, name):
        self._cluster = cluster
        self._option = f"--namespace={name}"

    def kubectl(self, *arguments):
        return self._cluster.kubectl(self._option, *arguments)

    def helm(self, *arguments, values=None):
        return self._cluster.helm(self._option, *arguments, values=values)

    def get(self, kind):
        """The objects of that kind, by name."""
        listed = json.loads(self.kubectl("get", kind, "--output=json"))["items"]
        return {found["metadata"]["name"]: found for found in listed}


def _definition(kind, api_version):
    group, version = api_version.split("/")
    plural = f"{kind.lower()}s"
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    served = {"name": version, "served": True, "storage": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, for a test"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [served | {"schema": {"openAPIV3Schema": anything}}],
        },
    }


def _write_kubeconfig(folder, port, authority):
    """For an administrator, whose token also goes into the server's list."""
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(authority)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    (path := folder / "kubeconfig").touch(0o600)
    path.write_text(json.dumps(config))
    return path


@contextmanager
def running_cluster(folder):
    port, tls = free_port(), issue_certificates(folder / "tls")
    kubeconfig = _write_kubeconfig(folder, port, tls.ca)
    cluster = Cluster(kubeconfig)
    with ExitStack() as stack:

        def start(name, *options):
            process = _Program([program(name), *options], folder / f"{name}.log", {})
            stack.callback(process.signal, signal.SIGKILL)
            return process

        [etcd] = stack.enter_context(running_etcd(folder)).members
        server = start(
            "kube-apiserver",
            f"--etcd-servers={etcd.url}",
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
            *(f"--tls-cert-file={tls.cert}", f"--tls-private-key-file={tls.key}"),
            *(f"--token-auth-file={folder / 'tokens.csv'}", "--authorization-mode=RBAC"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=192.0.2.0/24"),
            f"--service-account-key-file={tls.cert}",
            f"--service-account-signing-key-file={tls.key}",
            "--service-account-issuer=https://kubernetes.default.svc",
        )

        def is_ready():
            server.check_running()
            cluster.kubectl("get", "--raw=/readyz")

        eventually(is_ready, timeout=120, interval=1)
        cluster.create(*(_definition(*kind) for kind in OTHER_KINDS.items()))
        cluster.kubectl("wait", "--for=condition=Established", "--all", "crd")
        start(
            "kube-controller-manager",
            *(f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0"),
            "--controllers=statefulset",
        )
        yield cluster
