"""What the released control plane stored opens whole in today's, and the other way round."""

import secrets
from contextlib import ExitStack, closing, contextmanager

import grpc
import pytest
from google.protobuf import json_format

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import JoinRequest
from kvrelay.v1.cluster_pb2_grpc import ClusterServiceStub
from tests.compatibility.cluster import ControlPlane, held_open
from tests.engines.processes import eventually
from tests.etcd import running_etcd

pytestmark = pytest.mark.slow

POLICY = {
    "overlap": "OVERLAP_CHUNK",
    "min_remote_tokens": 7,
    "queue_timeout": "11.500s",
    "stall_timeout": "200s",
    "silence_timeout": "300s",
    "max_attempts": 5,
    "on_failure": "ON_FAILURE_FAIL",
    "max_queued": 9,
    "checksum": True,
    "link_failure_threshold": 4,
    "link_probe_interval": "0.250s",
    "history_size": 0,
    "trace_layers": True,
    "strategy": "STRATEGY_LEAST_LOADED",
    "rebalance": True,
    "rebalance_interval": "900s",
    "min_prefill": 2,
    "min_decode": 3,
}
"""Every released field, each at a value that is not its default."""

# These instances send no heartbeats, so a drain never ends.
READY, DRAINING = types.INSTANCE_STATE_READY, types.INSTANCE_STATE_DRAINING
AS_STARTED = types.ROLE_DECODE, admin.ROLE_SOURCE_SIDECAR
INSTANCES = {
    "drained": (DRAINING, *AS_STARTED),
    "evicted": (types.INSTANCE_STATE_EVICTED, *AS_STARTED),
    "host:8000/dp1": (DRAINING, types.ROLE_BOTH, admin.ROLE_SOURCE_OPERATOR),
    "reassigned": (READY, types.ROLE_PREFILL, admin.ROLE_SOURCE_OPERATOR),
    "restored": (READY, *AS_STARTED),
}
"""Each instance's state, role and role source after `decide`."""


def decide(client):
    client.update_policy(json_format.ParseDict(POLICY, admin.Policy()), *POLICY)
    client.evict("evicted")
    for name in ("drained", "host:8000/dp1", "restored"):
        client.drain(name)
    client.set_role("host:8000/dp1", types.ROLE_BOTH)
    for name in ("reassigned", "restored"):
        client.set_role(name, types.ROLE_PREFILL)
    client.resume("restored")
    client.clear_role("restored")


def assert_decided(client):
    policy, expected = client.policy(), json_format.ParseDict(POLICY, admin.Policy())
    assert [name for name in POLICY if getattr(policy, name) != getattr(expected, name)] == []
    found = {each.id: (each.state, each.role, each.role_source) for each in client.instances()}
    assert found == INSTANCES


def registration(name):
    topology = {"block_size": 16, "tp_size": 1, "stage_layers": [1], "layers": [0]}
    page = {"retention": "RETENTION_FULL", "packing": "PACKING_TOKEN", "heads": 1, "row_size": 64}
    topology["formats"] = [page | {"block_size": 16, "kernel_block_size": 16, "rows": 16}]
    engine = {"incarnation": name, "block_size": 16, "total_blocks": 100, "transports": ["tcp"]}
    engine |= {"ranks": [{"address": "127.0.0.1:1"}], "topology": topology}
    identity = {"instance_id": name, "sidecar_incarnation": secrets.token_hex(4)}
    status = {"state": READY, "engine": engine, "models": [{"name": "model"}]}
    return JoinRequest(
        register=identity | {"protocol_version": 1, "role": types.ROLE_DECODE, "status": status}
    )


@contextmanager
def control_plane(version, store, log):
    """Yield the admin client of a control plane that all the instances have joined."""
    with closing(ControlPlane(version, log, store)) as control, ExitStack() as stack:
        control.wait_ready()
        channel = grpc.insecure_channel(control.address, [("grpc.enable_http_proxy", 0)])
        stub = ClusterServiceStub(stack.enter_context(channel))
        for name in INSTANCES:
            stream = stub.Join(held_open(stack, registration(name)))
            stack.callback(stream.cancel)

        def all_joined():
            assert control.admin.status().instances == len(INSTANCES)

        eventually(all_joined)
        yield control.admin


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with running_etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture(params=["sqlite", "etcd"])
def store(request, tmp_path):
    if request.param == "etcd":
        return request.getfixturevalue("etcd").url(secrets.token_hex(4))
    return f"sqlite:///{tmp_path / 'control.db'}"


@pytest.mark.parametrize("direction", ["upgrade", "rollback"])
def test_policy_drains_and_roles_survive(released, today, store, direction, tmp_path):
    writer, reader = (released, today) if direction == "upgrade" else (today, released)
    with control_plane(writer, store, tmp_path / "writer.log") as client:
        defaults, term = client.policy(), client.status().term
        decide(client)
        if writer is today:  # These instances load none, but the store has then held one.
            with pytest.raises(grpc.RpcError, match="too old"):
                client.load_adapter("adapter", "/adapter")
        changed = client.policy()
        assert [name for name in POLICY if getattr(changed, name) == getattr(defaults, name)] == []
    with control_plane(reader, store, tmp_path / "reader.log") as client:
        assert_decided(client)
        assert client.status().term > term or store.startswith("sqlite")
