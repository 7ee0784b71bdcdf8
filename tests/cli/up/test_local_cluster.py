"""`kvrelay up` with its real children, whose vLLM is a stand-in that starts at once."""

import os
import signal
import socket
import sys

import psutil
import pytest

from kvrelay.client import connect
from kvrelay.v1.types_pb2 import INSTANCE_STATE_READY, OVERLAP_CHUNK
from tests.cli.processes import answers, fake_gpus, up
from tests.project.tools import ROOT

ENTRY = """
import os, runpy, sys, time
while "--hold" in sys.argv and not os.path.exists("go"):
    time.sleep(0.1)
runpy.run_module("tests.sidecar.fake_engine", run_name="__main__")
"""


@pytest.fixture
def env(tmp_path):
    """With `--hold`, an engine loads until the file `go` exists."""
    package = tmp_path / "stand-in/vllm"
    entry = package / "entrypoints/launchers/api_server/entry.py"
    entry.parent.mkdir(parents=True)
    entry.write_text(ENTRY)
    (package / "__init__.py").touch()
    paths = (package.parent, ROOT, os.environ.get("PYTHONPATH"))
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}


@pytest.fixture
def hangups():
    """Under nohup, `up` would inherit an ignored SIGHUP, and rightly keep it so."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def instances(addresses):
    with connect(str(addresses.control)) as client:
        return {instance.id: instance for instance in client.instances()}


@pytest.mark.slow
def test_a_clusters_life(tmp_path, env):
    env |= {"KVRELAY_CONTROL": "127.0.0.1:0", "KVRELAY_ID": "same", "KVRELAY_OVERLAP": "chunk"}
    with up(tmp_path, "--prefill-args=--hold", env=env) as (cluster, addresses):
        health = f"http://{addresses.clients}/health"
        cluster.wait_for(lambda: "decode-0 is ready" in cluster.output)
        assert not answers(health)

        (tmp_path / "go").touch()
        cluster.wait_for(lambda: f"Status page: http://{addresses.page}" in cluster.output)
        assert answers(health)
        assert answers(f"http://{addresses.page}/health")
        with connect(str(addresses.control)) as client:
            assert client.policy().overlap == OVERLAP_CHUNK

        engines = [psutil.Process(each.engine_pid) for each in instances(addresses).values()]
        first, second = (set(engine.cpu_affinity()) for engine in engines)
        assert first.isdisjoint(second) == (len(os.sched_getaffinity(0)) > 1)

        cluster.family()
        psutil.Process(instances(addresses)["prefill-0"].engine_pid).parent().kill()
        cluster.wait_for(lambda: "prefill-0 got signal 9" in cluster.output)
        assert instances(addresses)["decode-0"].state == INSTANCE_STATE_READY
        assert cluster.stop(signal.SIGTERM) == 0


@pytest.mark.slow
def test_engines_that_share_a_gpu_divide_it_and_load_in_turn(tmp_path, env, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    env["PATH"] = fake_gpus(tmp_path, 1)
    # `up` must take this environment's vLLM for one that uses GPUs.
    as_if = "from kvrelay_cli.up import vllm_build as b; b._version = lambda _: ''"
    kvrelay = (sys.executable, "-c", f"{as_if}; import kvrelay_cli.main as m; m.main()")
    with up(tmp_path, "--", "--hold", env=env, kvrelay=kvrelay) as (cluster, addresses):
        cluster.wait_for(lambda: answers(f"http://{addresses.page}/health"))

        def waiting():
            return [i for i in instances(addresses).values() if "another engine" in i.detail]

        [second] = cluster.wait_for(waiting, 60)
        assert not second.engine_pid

        (tmp_path / "go").touch()
        cluster.wait_for(lambda: "Serving at" in cluster.output)
        for name, instance in instances(addresses).items():
            engine = psutil.Process(instance.engine_pid)
            assert engine.environ()["CUDA_VISIBLE_DEVICES"] == "0"
            assert "--gpu-memory-utilization=0.45" in engine.cmdline()
            assert f"{name}: GPU 0 (shared, --gpu-memory-utilization 0.45)" in cluster.output
        assert cluster.stop() == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signum", "status"), [(signal.SIGINT, 0), (signal.SIGHUP, 0), (signal.SIGKILL, -9)]
)
def test_a_signal_while_engines_load_leaves_no_process(tmp_path, env, hangups, signum, status):
    with up(tmp_path, "--prefill=0", "--", "--hold", env=env) as (cluster, addresses):
        cluster.wait_for(lambda: answers(f"http://{addresses.page}/health"))
        cluster.wait_for(lambda: any(i.engine_pid for i in instances(addresses).values()))
        assert cluster.stop(signum) == status


@pytest.mark.slow
def test_an_engine_that_dies_at_start_gives_one_message_with_its_log(tmp_path, env):
    with up(tmp_path, "--decode-args=--crash", env=env) as (cluster, _):
        assert cluster.wait_until_all_are_gone() == 1
        assert cluster.output.count("kvrelay: ") == 1
        assert "decode-0: the engine exited" in cluster.output
        assert "no such model: absent" in cluster.output


@pytest.mark.parametrize("flag", ["--port", "--control-port"])
def test_a_taken_port_is_named_before_anything_starts(tmp_path, env, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with up(tmp_path, f"{flag}={port}", env=env) as (cluster, _):
            assert cluster.wait_until_all_are_gone() == 1
    assert f"({flag}) cannot listen on 127.0.0.1:{port}" in cluster.output
    assert not (tmp_path / "state").exists()


@pytest.mark.engine
@pytest.mark.matrix
def test_an_unknown_model_is_named(tmp_path):
    env = {"HF_HUB_OFFLINE": "1"}
    with up(tmp_path, "--prefill=0", "--model=nobody/nothing", env=env) as (cluster, _):
        assert cluster.wait_until_all_are_gone() == 1
        message = cluster.output.partition("kvrelay: cannot serve nobody/nothing: ")[2]
        assert "huggingface_hub" in message
