"""The sidecars of an engine that spans hosts, here on loopback and each with a fake part."""

import asyncio
import signal
import sys
from contextlib import AsyncExitStack, suppress

import grpc
import psutil
import pytest

from kvrelay.v1.experts_pb2 import ExpertMap, ExpertNeed, FollowRequest
from kvrelay.v1.experts_pb2_grpc import ExpertServiceStub
from kvrelay.v1.nodes_pb2_grpc import NodeServiceStub
from kvrelay.v1.types_pb2 import Role
from kvrelay_core.address import Address
from kvrelay_core.credentials import ClusterCredentials, Token
from kvrelay_core.errors import SetupError
from kvrelay_core.experts_config import VARIABLE, ExpertsConfig
from kvrelay_sidecar.cluster.directory import DRAINED, DRAINING, READY, SILENT
from kvrelay_sidecar.config import SidecarConfig
from kvrelay_sidecar.nodes import follower, head
from kvrelay_sidecar.sidecar import started
from tests.engines.processes import free_port, is_alive
from tests.project.tools import ROOT
from tests.sidecar.rig import ANY_PORT, until

VLLM = f"""#!/bin/sh
case "$*" in
  *--headless*--crash*|*--crash*--headless*) echo "no GPU 7"; exit 3 ;;
  *--headless*) exec {sys.executable} -S -c "import signal; signal.pause()" "$@" ;;
  *) cd {ROOT} && exec {sys.executable} -m tests.sidecar.fake_engine "$@" ;;
esac
"""
PUBLIC = Address("0.0.0.0", 0)
ON_RAY = ("--distributed-executor-backend=ray",)


class Nodes:
    """Starts the sidecars of one engine with two nodes, in the test's own event loop."""

    def __init__(self, rig, stack, folder):
        self.rig, self._stack, self._port = rig, stack, free_port()
        self._vllm = folder / "vllm"
        self._vllm.write_text(VLLM)
        self._vllm.chmod(0o755)

    def config(self, rank, *arguments, **options):
        command = (str(self._vllm), "serve", "m", "-tp", "2", "-n", "2", "-r", str(rank))
        defaults = {
            "role": Role.ROLE_DECODE,
            "instance_id": "d",
            "control": (Address("127.0.0.1", self.rig.control.port),),
            "engine_command": (*command, *arguments),
            "node_port": self._port,
            **dict.fromkeys(("listen", "peer_listen", "kv_listen"), ANY_PORT),
        }
        return SidecarConfig(**defaults | options)

    async def start(self, rank, *arguments, **options):
        config = self.config(rank, *arguments, **options)
        return await self._stack.enter_async_context(started(config))

    async def status(self, state=None, detail=""):
        def latest():
            got = self.rig.control.got
            statuses = [*(register.status for register in got("register")), *got("status")]
            fit = (s for s in statuses[-1:] if state in (None, s.state) and detail in s.detail)
            return next(fit, None)

        return await until(latest)

    def parts(self):
        """The live process of each node's part, by rank."""
        found = {}
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                # The script's shell is not yet the part that it becomes.
                if "-r" in (words := child.cmdline()) and words[0] == sys.executable:
                    found[int(words[words.index("-r") + 1])] = child
        return found

    async def running(self, other_than=()):
        await until(lambda: len(set(self.parts().values()) - set(other_than)) == 2)
        await self.status(READY)
        return self.parts()


@pytest.fixture
async def nodes(rig, tmp_path):
    await rig.start(silence=1)
    async with AsyncExitStack() as stack:
        yield Nodes(rig, stack, tmp_path)


@pytest.mark.slow
async def test_the_nodes_start_together_and_restart_together(nodes):
    await nodes.start(0)
    await nodes.status(detail="waiting for the engine's node 1")
    assert nodes.parts() == {}
    probes, kv = Address("127.0.0.1", free_port()), Address("127.0.0.2", 8100)
    await nodes.start(1, listen=probes, kv_listen=kv)
    parts = await nodes.running()
    assert "--headless" not in parts[0].cmdline()
    assert "--headless" in parts[1].cmdline()
    assert f'"kv_listen":"{kv}"' in " ".join(parts[1].cmdline())
    assert len(nodes.rig.control.got("register")) == 1

    for rank in (1, 0):
        parts[rank].kill()
        before, parts = parts, await nodes.running(other_than=parts.values())
        assert not any(map(is_alive, before.values()))

    async def get(path):
        async with nodes.rig.session.get(f"http://{probes}{path}") as response:
            return response.status, await response.text()

    async with asyncio.timeout(30):
        while (await get("/ready"))[0] != 200:
            await asyncio.sleep(0.05)
    assert (await get("/health"))[0] == 503
    assert "kvrelay_sidecar_engine_restarts_total 2.0" in (await get("/metrics"))[1]


@pytest.mark.slow
async def test_a_silent_node_first_takes_the_instance_out_and_then_restarts_it(nodes, monkeypatch):
    for end in (head, follower):
        monkeypatch.setattr(end, "LOST_SECONDS", 4)
    await nodes.start(0)
    config = nodes.config(1)
    command = ("sidecar", "--role=decode", f"--node-port={config.node_port}")
    other = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "kvrelay_cli", *command, "--listen=127.0.0.1:0", "--"),
        *config.engine_command,
    )
    try:
        pid = (await nodes.status(READY)).engine_pid
        other.send_signal(signal.SIGSTOP)
        await nodes.status(SILENT, "node 1 has stopped answering")
        other.send_signal(signal.SIGCONT)
        assert (await nodes.status(READY)).engine_pid == pid

        other.send_signal(signal.SIGSTOP)
        await nodes.status(detail="waiting for the engine's node 1")
        assert not psutil.pid_exists(pid)
        other.send_signal(signal.SIGCONT)
        assert (await nodes.status(READY)).engine_pid != pid
        # Unlike a real head, the fake one can be ready before the other node has started its part.
        await until(psutil.Process(other.pid).children)

        # A node that is told to stop outlasts the instance's work.
        other.terminate()
        await nodes.status(DRAINING, "node 1 is shutting down")
        await asyncio.sleep(0.6)
        assert other.returncode is None
        nodes.rig.control.change("d", state=DRAINED)
        assert await other.wait() == 0
        await nodes.status(detail="waiting for the engine's node 1")
    finally:
        if other.returncode is None:
            other.kill()
            await other.wait()


@pytest.mark.slow
async def test_a_part_that_cannot_start_ends_both_sidecars_with_its_log(nodes, monkeypatch):
    # The fake head would otherwise come up without its other node.
    monkeypatch.setenv("KVRELAY_CLUSTER_TOKEN", "unknown to the sidecar")
    credentials = ClusterCredentials(Token("sesame"))
    first = await nodes.start(0, credentials=credentials)
    second = await nodes.start(1, "--crash", credentials=credentials)
    with pytest.raises(SetupError, match=r"status 3 on node 1 before it was ready.*\nno GPU 7"):
        await first.tasks.failure
    with pytest.raises(SetupError, match=r"status 3 before it was ready.*\nno GPU 7"):
        await second.tasks.failure


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((), {"transport": "nixl"}, "--transport is tcp on node 0, and nixl on node 1"),
        (("-tp", "4"), {}, "--tensor-parallel-size is 2 on node 0, and 4 on node 1"),
        ((), {"experts": ExpertsConfig()}, "--remote-experts is off on node 0"),
        ((), {"credentials": ClusterCredentials()}, "wrong or missing cluster token"),
    ],
)
async def test_a_node_that_does_not_fit_is_refused_before_anything_loads(
    nodes, arguments, options, message
):
    credentials = {"credentials": ClusterCredentials(Token("sesame"))}
    await nodes.start(0, **credentials)
    second = await nodes.start(1, *arguments, **credentials | options)
    with pytest.raises(SetupError, match=f"refused this node: {message}"):
        await second.tasks.failure
    assert nodes.parts() == {}


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_link_on_which_nothing_is_written_is_no_refused_node(nodes, caplog, is_cancelled):
    """A follower opens such a link after a broken one, to learn whether its token was refused."""
    await nodes.start(0)
    async with grpc.aio.insecure_channel(f"127.0.0.1:{nodes.config(0).node_port}") as channel:
        probe = NodeServiceStub(channel).Link()
        if is_cancelled:
            await asyncio.sleep(0.2)
            probe.cancel()
            await asyncio.sleep(0.2)
        else:
            await probe.done_writing()
            assert await probe.code() is grpc.StatusCode.OK
    assert "refused a node" not in caplog.text
    await nodes.status(detail="waiting for the engine's node 1")


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("--master-addr=192.0.2.1",), {}, "cannot reach a KV listener on 127.0.0.1"),
        (("--master-addr=192.0.2.1",), {"kv_listen": PUBLIC}, "KV listener .* no credential"),
        ((), {"kv_listen": PUBLIC}, "--master-addr of node 0"),
        (("-dp=2", "-n=4", "-dpe"), {"experts": ExpertsConfig()}, "--remote-experts does not"),
        (ON_RAY, {}, "--nnodes is not for Ray"),
        (("-n=1", "-r=0", *ON_RAY), {"experts": ExpertsConfig()}, "support Ray"),
    ],
)
async def test_what_cannot_work_across_hosts_is_named(nodes, rank, arguments, options, message):
    with pytest.raises(SetupError, match=message):
        await nodes.start(rank, *arguments, **options)


@pytest.mark.slow
async def test_a_rank_on_another_node_gets_the_map_of_ffn_workers(nodes):
    first = await nodes.start(0, experts=ExpertsConfig())
    await nodes.start(1, experts=ExpertsConfig())
    part = await until(lambda: nodes.parts().get(1))
    first.drain.server.experts.receive(ExpertMap(gap="no worker has layer 3"))
    async with grpc.aio.insecure_channel(
        ExpertsConfig.parse(part.environ()[VARIABLE]).sidecar
    ) as channel:
        stream = ExpertServiceStub(channel).Follow()
        await stream.write(FollowRequest(need=ExpertNeed(layers=["3"])))
        assert (await stream.read()).map.gap == "no worker has layer 3"
        assert await until(lambda: nodes.rig.control.got("status")[-1].expert_need.layers) == ["3"]
