"""`kvrelay control`, as a process."""

import inspect
import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import grpc
import pytest

from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1 import types_pb2 as types
from kvrelay_cli.control import control
from kvrelay_controlplane.base.policy import Policy
from kvrelay_core.rpc import CHANNEL_OPTIONS
from kvrelay_core.timing import duration
from tests.controlplane.wire import TIMEOUT, Plane


def command(folder, *flags):
    fixed = "--listen=127.0.0.1:0", f"--store=sqlite:///{folder / 'control.db'}"
    return sys.executable, "-m", "kvrelay_cli", "control", *fixed, "--log-format=json", *flags


@contextmanager
def running(folder, *flags):
    with subprocess.Popen(command(folder, *flags), stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = (line for line in process.stderr if "listening on" in line)
            message = json.loads(next(lines))["message"]
            address, url = re.search(r"on (\S+), .* at (\S+)/", message).groups()
            yield process, Plane(address, url, grpc.aio.insecure_channel(address, CHANNEL_OPTIONS))
        finally:
            process.kill()


def test_every_policy_field_has_a_flag():
    assert set(Policy.__dataclass_fields__) <= set(inspect.signature(control).parameters)


@pytest.mark.slow
async def test_decisions_survive_kill_9_and_a_flag_overrides_them(tmp_path, monkeypatch):
    monkeypatch.setenv("KVRELAY_SILENCE_TIMEOUT", "60")
    with running(tmp_path, "--checksum") as (_, plane):
        await plane.join("d0")
        policy = pb.Policy(max_queued=5, max_attempts=5, min_decode=3)
        mask = {"paths": ["max_queued", "max_attempts", "min_decode"]}
        await plane.admin.UpdatePolicy(pb.UpdatePolicyRequest(policy=policy, update_mask=mask))
        await plane.admin.SetInstanceRole(pb.SetInstanceRoleRequest(id="d0", role=types.ROLE_BOTH))
        await plane.admin.DrainInstance(pb.DrainInstanceRequest(id="d0"))

    with running(tmp_path, "--max-attempts=1", "--overlap=chunk", "--strategy=least_loaded") as (
        process,
        plane,
    ):
        sidecar = await plane.join("d0")
        instance = (await plane.admin.GetInstance(pb.GetInstanceRequest(id="d0"))).instance
        assert (instance.role, instance.state) == (types.ROLE_BOTH, types.INSTANCE_STATE_DRAINED)
        policy = (await plane.admin.GetPolicy(pb.GetPolicyRequest())).policy
        assert (policy.max_queued, policy.max_attempts, policy.checksum) == (5, 1, False)
        assert (policy.overlap, policy.silence_timeout) == (types.OVERLAP_CHUNK, duration(60))
        assert (policy.strategy, policy.min_decode) == (pb.STRATEGY_LEAST_LOADED, 3)

        watch = plane.admin.WatchInstances(pb.WatchInstancesRequest())
        await watch.read()
        process.send_signal(signal.SIGTERM)
        assert await sidecar.end() is grpc.StatusCode.UNAVAILABLE
        assert process.wait(TIMEOUT) == 0
        assert "Traceback" not in process.stderr.read()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "says"),
    [
        ("--listen=127.0.0.1:{taken}", "the control plane cannot listen on 127.0.0.1:{taken}"),
        ("--http=127.0.0.1:{taken}", "the status page cannot listen on 127.0.0.1:{taken}"),
        ("--queue-timeout=2d", "queue_timeout must be from"),
    ],
)
def test_a_start_up_problem_is_one_clear_line(tmp_path, flag, says):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        taken = listener.getsockname()[1]
        started = command(tmp_path, "--http=127.0.0.1:0", flag.format(taken=taken))
        result = subprocess.run(started, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert says.format(taken=taken) in line
