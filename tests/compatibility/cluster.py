"""Control planes, sidecars and commands of any version, driven only from the outside."""

import json
import os
import queue
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc
import httpx

import kvrelay.client
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.admin_pb2 import TransferFilter
from tests.engines.processes import Process, eventually, family, free_port, frozen
from tests.project.tools import ROOT, run
from tests.released import importing

PROGRAMS = Path(__file__).with_name("programs")
ADMIN_TOKEN = "sesame"
MODEL = "instant"
PROMPT_TOKENS = 512


def loopback_address():
    return f"127.0.0.1:{free_port()}"


def held_open(stack, request):
    """The requests of a gRPC stream that sends `request`, and stays open until `stack` closes."""
    requests = queue.SimpleQueue()
    requests.put(request)
    stack.callback(requests.put, None)
    return iter(requests.get, None)


class Version:
    """One checkout of kvrelay, and the means to run it."""

    def __init__(self, tree):
        self.tree = tree
        self.env = importing(tree) | {"KVRELAY_ADMIN_TOKEN": ADMIN_TOKEN}

    def start(self, arguments, log, env=None):
        return Process(["kvrelay_cli", *arguments], log, self.env | (env or {}))

    def run_program(self, name, *arguments):
        """Run one of `programs/` on this version, and return the JSON that it prints."""
        command = (sys.executable, PROGRAMS / f"{name}.py", *arguments)
        return json.loads(run(*command, env=os.environ | self.env))

    @contextmanager
    def command_line(self, control):
        """Yield a function that runs this version's `kvrelay` command against `control`."""
        command = (sys.executable, PROGRAMS / "commands.py")
        env = os.environ | self.env | {"KVRELAY_CONTROL": control}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=env, text=True, **pipes) as server:

            def kvrelay(line, **env):
                print(json.dumps([line.split(), env]), file=server.stdin, flush=True)
                return Outcome(*json.loads(server.stdout.readline()))

            yield kvrelay


@dataclass
class Outcome:
    code: int
    output: str

    @property
    def json(self):
        assert self.code in (0, 130), self
        return json.loads(self.output)


class ControlPlane:
    def __init__(self, version, log, store, flags=(), env=None):
        self.address, page = loopback_address(), loopback_address()
        self.url = f"http://{page}"
        arguments = ["control", "--listen", self.address, "--http", page, "--store", store, *flags]
        self.process = version.start(arguments, log, env)
        self.admin = kvrelay.client.connect(self.address, token=ADMIN_TOKEN, timeout=60)

    def wait_ready(self):
        def leads():
            self.process.check_running()
            try:
                assert httpx.get(f"{self.url}/leader", trust_env=False, verify=False).is_success
                self.admin.status()
            except (httpx.TransportError, grpc.RpcError) as error:
                raise AssertionError from error

        eventually(leads)

    def close(self):
        self.admin.close()
        self.process.close()


class Cluster(ExitStack):
    """A control plane and sidecars in front of instant engines, which play whole transfers.

    `sidecars` gives each instance's version by its name, which starts with its role. The engines
    are always today's. They answer any route, as long as the body has a `prompt`.
    """

    def __init__(self, folder, control, sidecars, env=None):
        super().__init__()
        self.urls, self.connectors = {}, {}
        self._folder, self._env = folder, env
        self._versions = control, sidecars
        self._processes = []

    def __enter__(self):
        try:
            self._start(*self._versions)
        except BaseException:
            self.close()
            raise
        return self

    def _start(self, control, sidecars):
        headers = {"authorization": f"Bearer {ADMIN_TOKEN}"}
        self.http = self.enter_context(
            httpx.Client(headers=headers, timeout=60, trust_env=False, verify=False)
        )
        store, log = f"sqlite:///{self._folder / 'control.db'}", self._folder / "control.log"
        # With these flags every long prompt is disaggregated, and frozen engines are not given up.
        flags = ["--min-remote-tokens=16", "--strategy=least_loaded", "--silence-timeout=8"]
        self.control = self.enter_context(
            closing(ControlPlane(control, log, store, flags, self._env))
        )
        self.admin = self.control.admin
        engines = [word for name in sidecars for word in self.add_sidecar(name, sidecars[name])]
        command, log = ["benchmarks.instant_engine", *engines], self._folder / "engines.log"
        self._engines = self._own(Process(command, log, importing(ROOT)))
        self.control.wait_ready()
        self.wait_ready(*sidecars)

    def add_sidecar(self, name, version, *flags):
        """Start one, and return its engine's port and its connector's address."""
        listen, port = loopback_address(), free_port()
        self.urls[name], self.connectors[name] = f"http://{listen}", loopback_address()
        arguments = ["sidecar", "--id", name, "--role", name.partition("-")[0], *flags]
        arguments += ["--control", self.control.address, "--listen", listen]
        arguments += ["--engine-url", f"http://127.0.0.1:{port}"]
        arguments += ["--connector-listen", self.connectors[name]]
        self._own(version.start(arguments, self._folder / f"{name}.log", self._env))
        return port, self.connectors[name]

    def _own(self, process):
        self._processes.append(process)
        self.callback(process.signal, signal.SIGKILL)
        return process

    def wait_ready(self, *names):
        """Wait until both the control plane and these instances' own sidecars call them ready."""

        def ready():
            for process in self._processes:
                process.check_running()
            for name in names:
                assert self.states().get(name) == types.INSTANCE_STATE_READY, name
                assert self.http.get(f"{self.urls[name]}/ready").is_success, name

        eventually(ready)

    def states(self):
        return {instance.id: instance.state for instance in self.admin.instances()}

    def post(self, gateway, route="/v1/completions", **fields):
        """Send a long prompt that no engine has cached."""
        prompt = [int.from_bytes(os.urandom(4)), *range(PROMPT_TOKENS - 1)]
        body = {"model": MODEL, "prompt": prompt, "max_tokens": 3} | fields
        return self.http.post(self.urls[gateway] + route, json=body)

    def finished_transfer(self, response):
        assert response.headers["x-kvrelay-mode"] == "disaggregated", response.headers

        def finished():
            transfer = self.admin.transfer(response.headers["x-kvrelay-transfer-id"])
            assert transfer.state >= types.TRANSFER_STATE_COMPLETED, transfer
            return transfer

        return eventually(finished)

    @contextmanager
    def live_transfer(self, gateway):
        """Yield a transfer that cannot end, because the engines are frozen."""

        def the_live_one():
            live = list(self.admin.transfers(TransferFilter(live=True)))
            assert len(live) == 1
            return live[0]

        with ThreadPoolExecutor(1) as client, frozen(family(self._engines.popen.pid)):
            client.submit(self.post, gateway)
            yield eventually(the_live_one)

    @contextmanager
    def drained(self, *names):
        for name in names:
            self.admin.drain(name)
        try:
            yield
        finally:
            for name in names:
                self.admin.resume(name)
            self.wait_ready(*names)
