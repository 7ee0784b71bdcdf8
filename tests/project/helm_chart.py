"""The Helm chart, rendered with sets of values that between them turn everything on."""

import json
import subprocess
from functools import cache

import yaml

from tests.project.tools import ROOT, program

CHART = ROOT / "deploy/helm/kvrelay"
NAMESPACE = "serving"
AWKWARD = [
    "$(POD_NAME)",
    "$$(HOME) $$ $",
    "a b; `id` | 'c' \"d\" \\ #e",
    "one\n---\nkind: two",
    "{{ .Release.Name }} <no value>",
    '{"json": [1, null]}',
    "naïve 模型",
    "no",
    "",
]


def namespace_peer(name):
    return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}


# "default" and "production" also install the released chart, so they have only its values.
VALUES = {
    "default": {},
    "production": {
        "image": {"repository": "registry.example/kvrelay", "digest": "sha256:" + "0" * 64},
        "vllmArgs": ["--max-model-len", 1048576],
        "modelCache": {"perPodSize": "100Gi", "storageClass": "fast"},
        "credentials": {
            "apiKey": {"secret": "clients", "key": "key"},
            "hubToken": {"secret": "hub"},
        },
        "tls": {"enabled": True},
        "control": {
            "replicas": 3,
            "store": "etcd",
            "image": {"tag": "small"},
            "policy": {"min_remote_tokens": 2000000, "stall_timeout": 7.5, "overlap": "chunk"}
            | {"checksum": True, "trace_layers": False},
        },
        "etcd": {
            "endpoints": ["etcd-0.etcd:2379", "etcd-1.etcd:2379", "[fd00::2]:2479"],
            "ca": {"secret": "etcd-client"},
            "clientCertificateSecret": "etcd-client",
            "user": "kvrelay",
            "password": {"secret": "etcd-user"},
        },
        "pools": {"env": {"A": "shared", "B": "shared"}, "sidecarArgs": ["--micro-batches=2"]},
        "prefill": {"tensorParallel": 2, "pipelineParallel": 2, "autoscaling": {"enabled": True}},
        "decode": {
            "dataParallel": 2,
            "drainTimeout": 900,
            "env": {
                "B": "own",
                "NODE": {"valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            },
            "autoscaling": {"enabled": True, "minReplicas": 2},
        },
        "ffn": {
            "enabled": True,
            "pipelineParallel": 2,
            "autoscaling": {"enabled": True, "minReplicas": 4},
        },
        "networkPolicy": {
            "clients": [namespace_peer("apps")],
            "operators": [namespace_peer("operators")],
            "monitoring": [namespace_peer("monitoring")],
            "restrictEgress": True,
            "egress": [{"ports": [{"protocol": "TCP", "port": 443}]}],
        },
        "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
        "keda": {"prometheus": "http://prometheus.monitoring:9090"},
        "tracing": {"endpoint": "http://collector.monitoring:4317"},
    },
    "rdma": {
        "transport": "nixl",
        "insecure": True,
        "ipv6": True,
        "clusterDomain": "corp.example",
        "fullnameOverride": "a-name-that-is-much-too-long-for-a-stateful-set-to-have",
        "commonLabels": {"team": "inference"},
        "imagePullSecrets": [{"name": "registry"}],
        "serviceAccount": {"existing": "models"},
        "service": {"type": "LoadBalancer", "port": 80, "annotations": {"a": "b"}},
        "tls": {"enabled": True, "issuerRef": {"name": "ca", "kind": "Issuer"}},
        "modelCache": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}},
        "control": {"persistence": {"existingClaim": "store"}},
        "networkPolicy": {"otherMembers": [{"ipBlock": {"cidr": "fd00::/64"}}]},
        "pools": {
            "hostNetwork": True,
            "readinessPath": "/ready",
            "maxUnavailable": "25%",
            "resources": {"limits": {"rdma/hca": 1}},
            "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},
            "nodeSelector": {"fabric": "roce"},
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
            "runtimeClassName": "nvidia",
            "podAnnotations": {"a": "b"},
            "volumes": [{"name": "extra", "emptyDir": {}}],
            "volumeMounts": [{"name": "extra", "mountPath": "/extra"}],
        },
    },
    "gateway": {
        "httpRoute": {
            "enabled": True,
            "parentRefs": [{"name": "public", "namespace": "gateways"}],
            "hostnames": ["llm.example"],
            "paths": ["/v1", "/invocations"],
        },
        "inferencePool": {
            "enabled": True,
            "endpointPickerRef": {"name": "picker", "port": {"number": 9002}},
        },
        "service": {"tlsSecret": "api"},
        "credentials": {"tenants": {"secret": "tenants"}},
        "prefill": {"idleTimeout": 900},
        "ffn": {"enabled": True},
        "podMonitor": {"enabled": True, "sidecarTlsConfig": {"serverName": "llm.example"}},
        "networkPolicy": {
            "gateways": [namespace_peer("gateways")],
            "monitoring": [namespace_peer("monitoring")],
        },
    },
    "awkward": {
        "accelerator": "cpu",
        "model": "/models/$(POD_NAME) it's; here",
        "vllmArgs": AWKWARD,
        "control": {"persistence": {"enabled": False}},
        "networkPolicy": {"enabled": False},
        "pools": {"endpointDelay": 0, "env": {f"V{n}": text for n, text in enumerate(AWKWARD)}},
        "ffn": {"enabled": True},
    },
}


def helm(*arguments, values):
    command = (program("helm"), *arguments, CHART, f"--namespace={NAMESPACE}", "--values=-")
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values):
    result = helm("template", "kv", values=values)
    assert result.returncode == 0, result.stderr
    return [found for found in yaml.load_all(result.stdout, yaml.CSafeLoader) if found]


@cache
def rendered(name):
    return render(VALUES[name])


def of_kind(objects, kind):
    return [found for found in objects if found["kind"] == kind]


def selects(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items()
