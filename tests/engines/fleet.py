"""A cluster of real processes and real engines, with handles to break each part."""

import contextlib
import functools
import os
import signal
from collections import Counter

import grpc
import httpx
import psutil
from google.protobuf import json_format
from prometheus_client.parser import text_string_to_metric_families

import kvrelay.client
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.admin_pb2 import Policy, TransferFilter
from kvrelay_core.address import Address
from kvrelay_core.credentials import ADMIN_TOKEN, TLS_FILES
from kvrelay_core.names import dp_instance_id
from kvrelay_core.parallelism import Parallelism
from tests.engines.models import ENGINE_ENV
from tests.engines.processes import Process, eventually, family, free_port, send
from tests.kv_proxy import KvProxy

START_SECONDS = 480
_SERVER = "vllm.entrypoints.launchers.api_server.entry"


def http(url, **options):
    limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
    transport = httpx.HTTPTransport(limits=limits, verify=False, **options)
    return httpx.Client(base_url=url, timeout=240, transport=transport, trust_env=False)


def tls_env(tls):
    return dict(zip(TLS_FILES, map(str, (tls.cert, tls.key, tls.ca)), strict=True))


def metrics(client):
    """Samples summed by name, and by name and any one label value: `name:value`."""
    totals = Counter()
    for metric in text_string_to_metric_families(client.get("/metrics").text):
        for sample in metric.samples:
            for key in {sample.name, *(f"{sample.name}:{v}" for v in sample.labels.values())}:
                totals[key] += sample.value
    return totals


class Server(Process):
    """A module that takes --host and --port, and answers /health."""

    def __init__(self, module, args, log, env):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.http = http(self.url)
        super().__init__([module, "--host", "127.0.0.1", "--port", port, *args], log, env)

    def wait_ready(self):
        def answers():
            self.check_running()
            try:
                assert self.http.get("/health").status_code == 200
            except httpx.TransportError as error:
                raise AssertionError from error

        eventually(answers, START_SECONDS, interval=0.5)


class Engine(Server):
    """vLLM with no sidecar in charge of it."""

    def __init__(self, log, model, args, env=None):
        super().__init__(_SERVER, ["--model", model, *args], log, ENGINE_ENV | (env or {}))


class Instance(Process):
    """A sidecar. Unless `proxied` is false, its KV passes through proxies that tests can rule."""

    def __init__(self, fleet, name, role, engine_args, proxied=True, flags=(), env=None):
        size = Parallelism.of([str(word) for word in engine_args if word != "--"])
        self.id = name
        self.ids = [dp_instance_id(name, dp_rank) for dp_rank in range(size.dp)]
        self._fleet = fleet
        port, kv, front = free_port(), free_port(size.ranks), free_port(size.ranks)
        self.url = f"http://127.0.0.1:{port}"
        self.http = http(self.url)
        self.proxies = [
            KvProxy(Address("127.0.0.1", kv + rank), front + rank)
            for rank in range(size.ranks if proxied else 0)
        ]
        command = ["kvrelay_cli", "sidecar", "--id", name, "--role", role]
        command += ["--control", ",".join(fleet.addresses), "--listen", f"127.0.0.1:{port}"]
        command += ["--peer-listen", f"127.0.0.1:{free_port()}", *flags]
        if proxied:
            command += ["--kv-listen", f"127.0.0.1:{kv}", "--kv-advertise", f"127.0.0.1:{front}"]
        log = fleet.folder / f"{name}.log"
        super().__init__([*command, *engine_args], log, fleet.env | (env or {}))

    @property
    def record(self):
        return self._fleet.admin.instance(self.id)

    @property
    def engine_processes(self):
        return family(self.record.engine_pid)

    def engine_http(self):
        """A client of the engine itself, behind the sidecar's back."""
        commands = (child.cmdline() for child in psutil.Process(self.popen.pid).children())
        words = next(words for words in commands if "--uds" in words)
        return http("http://engine", uds=words[words.index("--uds") + 1])

    def engine_metrics(self):
        with self.engine_http() as client:
            return metrics(client)

    def kill_engine(self):
        """Only the API server: clearing up the rest is the sidecar's job."""
        record = self.record
        self._fleet.ended_lives.add(record.engine.incarnation)
        os.kill(record.engine_pid, signal.SIGKILL)

    def kill_engine_core(self):
        """All but the API server, which then ends its requests with vLLM's own error."""
        self._fleet.ended_lives.add(self.record.engine.incarnation)
        send(self.engine_processes[1:], signal.SIGKILL)

    def stop(self, signum):
        self._fleet.ended_lives.add(self.record.engine.incarnation)
        return self.signal(signum)

    def close(self):
        super().close()
        for proxy in self.proxies:
            proxy.close()


class Fleet:
    def __init__(self, folder, env=None, tls=None, spare=False):
        """With `spare`, sidecars also know of an address where a second control plane can start."""
        self.folder = folder
        self.store = f"sqlite:///{folder / 'control.db'}"
        self.env = ENGINE_ENV | (env or {})
        if tls:
            self.env |= tls_env(tls)
        self.instances = {}
        self.ended_lives = set()
        self._lives = {}
        self.address, self.control = self.start_control()
        self.addresses = [self.address, *[f"127.0.0.1:{free_port()}"] * spare]
        self.admin = self.connect(tls)

    def start_control(self):
        """What sidecars get as --control, and the process behind it."""
        address = f"127.0.0.1:{free_port()}"
        return address, self.control_plane(address)

    def control_plane(self, listen, name="control", flags=(), env=None):
        """Start one. A flag in `flags` overrides the same flag here."""
        command = ["kvrelay_cli", "control", "--listen", listen, "--http", "127.0.0.1:0"]
        command += ["--store", self.store, "--min-remote-tokens", 0]
        # Variables, unlike flags, are no error to a released control plane.
        newer = {
            "KVRELAY_HANDOVER_AGE": "0",  # Tests drain to steer requests, and count what moves.
            "KVRELAY_MAX_STRIPES": "1",  # Or else it would depend on how busy the machine is.
        }
        env = newer | self.env | (env or {})
        return Process([*command, *flags], self.folder / f"{name}.log", env)

    def connect(self, tls):
        return kvrelay.client.connect(
            self.address,
            token=self.env.get(ADMIN_TOKEN, ""),
            credentials=tls and tls.grpc_client(),
            timeout=60,
        )

    def serve(self, name, model, args, **options):
        """Add an instance whose role is the start of its name."""
        return self._add(name, ["--", "vllm", "serve", model, *args], **options)

    def attach(self, name, engine, connector_address):
        args = ["--engine-url", engine.url, "--connector-listen", connector_address]
        return self._add(name, args, proxied=False)

    def remove(self, instance):
        del self.instances[instance.id]
        self._lives.pop(instance.id, None)
        instance.close()

    def close(self):
        self.admin.close()
        for process in [*self.instances.values(), self.control]:
            process.close()

    def __getitem__(self, name):
        return self.instances[name]

    def having_role(self, role):
        return [instance for name, instance in self.instances.items() if name.startswith(role)]

    @property
    def ids(self):
        """Each data-parallel rank is an instance of its own to the control plane."""
        return {name for instance in self.instances.values() for name in instance.ids}

    def records(self):
        try:
            return [record for record in self.admin.instances() if record.id in self.ids]
        except grpc.RpcError as error:
            raise AssertionError(f"no control plane: {error}") from error

    def wait_ready(self):
        """Wait for every instance. An engine that has restarted unbidden is an error."""

        def ready():
            for process in filter(None, [self.control, *self.instances.values()]):
                process.check_running()
            lives = {
                record.id: record.engine.incarnation
                for record in self.records()
                if record.state == types.INSTANCE_STATE_READY
            }
            assert lives.keys() == self.ids
            assert not self.ended_lives & set(lives.values())
            return lives

        before, self._lives = self._lives, eventually(ready, START_SECONDS, interval=0.3)
        crashed = [
            name
            for name, life in before.items()
            if life != self._lives[name] and life not in self.ended_lives
        ]
        assert not crashed, f"engines crashed: see {self.folder}"

    def assert_clean(self):
        """Nothing is pinned, held or counted, and no engine has exited by itself."""

        def clean():
            assert not list(self.admin.transfers(TransferFilter(live=True)))
            for record in self.records():
                assert (record.pinned_blocks, record.active_requests) == (0, 0), record
                assert record.free_blocks == record.engine.total_blocks > 0, record

        self.wait_ready()
        eventually(clean, timeout=30)

    def transfer(self, answer):
        """The final record of the transfer behind an answer."""
        assert answer.headers["x-kvrelay-mode"] == "disaggregated", answer.headers
        return self.final(answer.headers["x-kvrelay-transfer-id"])

    def final(self, transfer_id):
        def over():
            transfer = self.admin.transfer(transfer_id)
            assert transfer.state >= types.TRANSFER_STATE_COMPLETED, transfer
            return transfer

        return eventually(over)

    @contextlib.contextmanager
    def policy(self, **fields):
        before = self.admin.policy()
        self.admin.update_policy(json_format.ParseDict(fields, Policy()), *fields)
        try:
            yield
        finally:
            self.admin.update_policy(before, *fields)

    def spreading(self, **fields):
        """For a test that expects work on every instance. The default strategy may give none, for
        two minutes, to an engine whose last steps a busy machine has slowed."""
        return self.policy(strategy="STRATEGY_LEAST_LOADED", **fields)

    @contextlib.contextmanager
    def drained(self, *names):
        for name in names:
            self.admin.drain(name)
        try:
            yield
        finally:
            for name in names:
                self.admin.resume(name)

    @contextlib.contextmanager
    def losing_engines(self):
        """Engines may end in this block. It yields a set, which afterwards has their instances."""
        self.wait_ready()
        before, lost = self._lives, set()
        self._lives = {}
        yield lost
        self.wait_ready()
        lost.update(name for name, life in before.items() if life != self._lives[name])

    @contextlib.contextmanager
    def kv_rule(self, rule):
        """Show each layer that any instance sends to `rule(instance, passing)`."""
        sources = {proxy: i for i in self.instances.values() for proxy in i.proxies}
        for proxy, source in sources.items():
            proxy.rule = functools.partial(rule, source)
        try:
            yield
        finally:
            for proxy in sources:
                proxy.rule = None

    def _add(self, name, args, **options):
        self.instances[name] = Instance(self, name, name.partition("-")[0], args, **options)
        return self.instances[name]
