"""The life of a local cluster: start its parts in order, serve, and leave nothing behind."""

import json
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import grpc

from kvrelay.client import Client
from kvrelay.v1 import types_pb2
from kvrelay.v1.admin_pb2 import Instance
from kvrelay_cli import admin, options
from kvrelay_cli.output import printable
from kvrelay_cli.up import cores, gpus, plan
from kvrelay_cli.up.api_key import api_key
from kvrelay_cli.up.children import Child
from kvrelay_cli.up.inventory import find_gpus
from kvrelay_cli.up.progress import Progress
from kvrelay_cli.up.vllm_build import engine_defaults
from kvrelay_core.credentials import MutualTls
from kvrelay_core.errors import SetupError
from kvrelay_core.names import word

_POLL_SECONDS = 0.25
_STOPPING_POLL_SECONDS = 0.05
_JOIN_SECONDS = 120
_DRAIN_SECONDS = 30
_STOP_SECONDS = 15


class _Stopped(Exception):
    """A signal arrived while the cluster was starting."""


def run(options: plan.Options, state_dir: Path | None) -> None:
    addresses = plan.Addresses.claim(options.port, options.control_port)
    defaults = engine_defaults()
    demands = plan.gpu_demands(options)
    assignments = gpus.assign(find_gpus() if defaults.uses_gpus else [], demands)
    host_cores = [] if defaults.uses_gpus else cores.find_cores()
    own_cores = cores.assign(host_cores, demands, cores.find_quota())
    with admin.dial(addresses.control) as client:
        directory = _prepare(state_dir)
        parts = plan.ClusterPlan(options, addresses, directory, defaults, assignments, own_cores)
        cluster = LocalCluster(parts, client)
        try:
            cluster.start()
            cluster.serve()
        except _Stopped:
            pass
        except SetupError as error:
            what = f"cannot serve {printable(options.model)}"
            raise SetupError(f"{what}: {error}\nThe logs are in {directory}") from error
        finally:
            cluster.stop()
    if state_dir is None and not cluster.lost_a_part:
        shutil.rmtree(directory, ignore_errors=True)


def _prepare(state_dir: Path | None) -> Path:
    try:
        if state_dir is None:
            return Path(tempfile.mkdtemp(prefix="kvrelay-up-"))
        state_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make the state folder (--state-dir): {error}") from error
    return state_dir.resolve()


class LocalCluster:
    """Starts, watches and stops the processes of `kvrelay up`."""

    def __init__(self, parts: plan.ClusterPlan, client: Client) -> None:
        self._plan = parts
        self._client = client
        self._env = plan.environment(parts.defaults)
        self._sidecars, self._workers = parts.sidecars(), parts.ffn_workers()
        self._children: list[Child] = []
        self._instances: dict[str, Instance] = {}
        self._signals: list[int] = []
        self._serving = False
        self.lost_a_part = False
        """Whether a part ended while the cluster served. The logs are then kept."""

    def start(self) -> None:
        self._catch_signals()
        options, assignments = self._plan.options, self._plan.assignments
        pool = f", with {options.pool.workers} FFN workers," if self._workers else ""
        _say(
            f"Starting {options.prefill} prefill and {options.decode} decode instances{pool} of "
            f"{printable(options.model)}. Logs: {self._plan.state_dir}"
        )
        for line in gpus.describe(assignments, plan.gpu_demands(options)) if assignments else ():
            _say(printable(line))
        for line in cores.describe(self._plan.cores):
            _say(line)
        *others, front = self._sidecars
        members = [*self._sidecars, *self._workers]
        with Progress(members) as progress:
            self._launch([self._plan.control()])
            self._wait(progress, lambda: True, _JOIN_SECONDS)
            self._launch(self._workers)
            # vLLM would count what a worker on its GPU allocates meanwhile as the engine's own.
            sharing = {worker.name for worker in self._workers if worker.assignment.shared}
            self._wait(progress, lambda: sharing <= self._loaded().keys(), float("inf"))
            # The sidecar on --port starts last: its /health waits only for instances that it knows.
            self._launch(others)
            self._wait(progress, lambda: self._have_joined(others), _JOIN_SECONDS)
            self._launch([front])
            # There is no deadline, because a large model may have to be downloaded first.
            self._wait(progress, lambda: len(self._loaded()) == len(members), float("inf"))
        self._serving = True
        _say(self._welcome(self._instances[front.name]))

    def serve(self) -> None:
        while not self._signals:
            for child in [child for child in self._children if not child.running]:
                self._children.remove(child)
                self.lost_a_part = True
                _say(f"kvrelay: {child.exit_report()}\nThe other parts keep running.", error=True)
            if not self._running(self._sidecars):
                raise SetupError("every instance has stopped")
            time.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        """Sidecars go first: they need the FFN workers and the control plane to drain."""
        if self._signals:
            _say("Stopping.")
        if self._serving and self._signals == [signal.SIGTERM]:
            self._signal(self._running(self._sidecars), signal.SIGTERM, _DRAIN_SECONDS)
        self._signal(self._running(self._sidecars), signal.SIGINT, _STOP_SECONDS)
        self._signal(self._running(self._workers), signal.SIGINT, _STOP_SECONDS)
        self._signal(self._children, signal.SIGINT, _STOP_SECONDS)
        for child in self._children:
            child.kill()

    def _catch_signals(self) -> None:
        """Record signals, since an exception could come between starting and listing a child."""
        caught = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As under nohup.
            caught.append(signal.SIGHUP)
        for signum in caught:
            signal.signal(signum, lambda number, _: self._signals.append(number))

    def _launch(self, parts: Sequence[plan.Part]) -> None:
        for part in parts:
            self._children.append(Child(part, self._env))

    def _wait(self, progress: Progress, done: Callable[[], bool], seconds: float) -> None:
        """Wait until the control plane answers, and its instances satisfy `done`."""
        deadline = time.monotonic() + seconds
        while not self._signals:
            for child in self._children:
                if not child.running:
                    raise SetupError(child.exit_report())
            try:
                self._instances = {instance.id: instance for instance in self._client.instances()}
            except grpc.RpcError as error:
                problem = f"the control plane does not answer: {error.details()}"
            else:
                problem = "some sidecars have not joined the control plane"
                progress.update(self._loaded())
                if done():
                    return
            if time.monotonic() > deadline:
                raise SetupError(f"after {seconds} s, {problem}")
            time.sleep(_POLL_SECONDS)
        raise _Stopped

    def _have_joined(self, parts: Sequence[plan.Part]) -> bool:
        return all(part.name in self._instances for part in parts)

    def _loaded(self) -> dict[str, str]:
        """The state of each part that has loaded. A drain in the store can keep it from "ready"."""
        ours = (self._instances.get(part.name) for part in [*self._sidecars, *self._workers])
        return {
            instance.id: word(types_pb2.InstanceState.DESCRIPTOR, instance.state)
            for instance in ours
            if instance
            and (instance.HasField("engine") or instance.role == types_pb2.ROLE_FFN)
            and instance.state != types_pb2.INSTANCE_STATE_STARTING
        }

    def _running(self, parts: Sequence[plan.Part]) -> list[Child]:
        return [child for child in self._children if child.running and child.part in parts]

    def _signal(self, children: Sequence[Child], signum: signal.Signals, seconds: float) -> None:
        """Signal `children` and wait for their end. One more signal to `up` cuts a drain short."""
        for child in children:
            child.send(signum)
        deadline = time.monotonic() + seconds
        while any(child.running for child in children) and time.monotonic() < deadline:
            if signum is signal.SIGTERM and len(self._signals) > 1:
                return
            time.sleep(_STOPPING_POLL_SECONDS)

    def _welcome(self, front: Instance) -> str:
        messages = [{"role": "user", "content": "Hello"}]
        body = json.dumps({"model": front.model, "messages": messages, "max_tokens": 32})
        key = api_key()
        header = f'    -H "Authorization: Bearer {key.in_shell}" \\\n' if key.token else ""
        control = str(self._plan.addresses.control)
        flag = "" if control == options.DEFAULT_CONTROL else f" --control {control}"
        scheme = "https" if MutualTls.from_env() else "http"
        return (
            f"\nServing at {front.url}\n\n"
            f"  curl {front.url}/v1/chat/completions -H 'Content-Type: application/json' \\\n"
            f"{header}    -d {shlex.quote(body)}\n\n"
            f"Status page: {scheme}://{self._plan.addresses.page}\n"
            f"Transfers:   kvrelay transfers list{flag}\n"
            "A prompt shorter than --min-remote-tokens runs on one engine, and has no transfer.\n"
            "Ctrl-C stops the cluster."
        )


def _say(text: str, *, error: bool = False) -> None:
    """Print, but let no closed terminal or pipe keep the parts from being stopped."""
    with suppress(OSError):
        print(text, file=sys.stderr if error else sys.stdout, flush=True)
