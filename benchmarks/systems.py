"""The systems that serve a model side by side: plain vLLM, kvrelay, and the peer.

They get the same engine settings and take turns on the same two cores. One core is for the prefill
engine whose turn it is. Everything else, the client included, shares the other.
"""

import contextlib
import json
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.network import free_loopback, limit_loopback, loopback_bytes
from benchmarks.router import Router
from tests.engines.answers import ask
from tests.engines.checks import COMPUTED, TRANSFERRED, assert_pulled
from tests.engines.fleet import Engine, Fleet, metrics
from tests.engines.models import BLOCK, engine_args
from tests.engines.processes import Process, cpu_seconds, eventually, family, free_port

CHUNK = 512
LAYERS = 30
TOKEN_BYTES = LAYERS * 2 * 3 * 64 * 4
"""Keys and values of three heads, each of 64 float32 numbers."""

LINKS = {"200 Mbit/s": 200, "1 Gbit/s": 1000, "unshaped": None}
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
"""Holds matrix products and torch's own kernels to AVX2. vLLM's attention is not held."""

_PREFILL_SECONDS = "vllm:request_prefill_time_seconds"


@dataclass(frozen=True)
class Timing:
    """One request for one token. Times are in milliseconds."""

    text: str
    first_token: float
    prefill: float
    """From the first step on the prompt to the end of the last, by vLLM's own clock."""
    exposed: float = 0
    last_token: float = 0
    """The decode engine's step on the prompt's last token."""


def kv_bytes(tokens):
    return -(-tokens // BLOCK) * BLOCK * TOKEN_BYTES


def two_cores():
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise RuntimeError("this benchmark needs two cores")
    return cores[:2]


def pin(processes, *cores):
    for process in processes:
        for thread in process.threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)


def set_link(link):
    if mbit := LINKS[link]:
        limit_loopback(f"{mbit}mbit")
    else:
        free_loopback()


def words_of(model):
    """Words that are one token of four bytes, which is about the mean of real text."""
    vocabulary = json.loads((Path(model) / "tokenizer.json").read_text())["model"]["vocab"]
    return sorted(f" {token[1:]}" for token in vocabulary if re.fullmatch("Ġ[a-z]{3}", token))


class DefaultFleet(Fleet):
    """With the product's default policy, and not that of the tests."""

    def control_plane(self, listen):
        self.status_url = f"http://127.0.0.1:{free_port()}"
        command = ["kvrelay_cli", "control", "--listen", listen, "--store", self.store]
        command += ["--http", self.status_url.removeprefix("http://")]
        return Process(command, self.folder / "control.log", self.env)


class Testbed(contextlib.ExitStack):
    """Starts the systems at once, and stops them. Use it only inside a private network."""

    def __init__(self, logs, model, env=None):
        super().__init__()
        self.logs, self.model, self.env = logs, model, env or {}
        self.prefill_core, self.other_core = two_cores()
        self.systems = []

    def own(self, thing):
        return self.enter_context(contextlib.closing(thing))

    def args(self, chunk=CHUNK):
        return [*engine_args(chunk, blocks=96), "--served-model-name", "smollm"]

    def engine(self, name, args, env=None):
        # A proxy's connections stay open between turns.
        env = self.env | {"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600"} | (env or {})
        return self.own(Engine(self.logs / f"{name}.log", self.model, args, env))

    def wait_ready(self):
        for system in self.systems:
            system.wait_ready()
        self.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        pin(everything := family(os.getpid()), self.other_core)
        eventually(lambda: _assert_idle(everything), timeout=30)

    @contextlib.contextmanager
    def prefilling(self, processes):
        """Only main threads get the core. They compute, while any others send."""
        for process in processes:
            os.sched_setaffinity(process.pid, {self.prefill_core})
        try:
            yield
        finally:
            pin(processes, self.other_core)


class Plain:
    """vLLM with no connector."""

    name = "plain vLLM"

    def __init__(self, bed):
        self._bed = bed
        self._engine = bed.engine("plain", bed.args())
        bed.systems.append(self)

    def wait_ready(self):
        self._engine.wait_ready()

    def time(self, prompt, link):
        set_link(link)
        with self._bed.prefilling(family(self._engine.popen.pid)):
            counted = _counting(self._engine.http)
            answer, first_token = time_first_token(self._engine.http, prompt)
        counts = counted()
        assert counts[COMPUTED] == len(prompt)
        return Timing(answer.text, first_token, _prefill_ms(counts))


class Relay:
    """kvrelay, with one prefill and one decode instance."""

    name = "kvrelay"

    def __init__(self, bed, transport="tcp"):
        self._bed, self._transport = bed, transport
        (folder := bed.logs / f"kvrelay-{transport}").mkdir()
        env = {"KVRELAY_TRANSPORT": transport, "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
        self.fleet = bed.own(Fleet(folder, bed.env | env))
        self.prefill, self.decode = (
            self.fleet.serve(name, bed.model, bed.args(), proxied=False)
            for name in ("prefill-0", "decode-0")
        )
        bed.systems.append(self)

    def wait_ready(self):
        self.fleet.wait_ready()
        assert {record.engine.transports[0] for record in self.fleet.records()} == {self._transport}
        self._engines = [self._bed.own(i.engine_http()) for i in (self.prefill, self.decode)]

    def time(self, prompt, link):
        set_link(link)
        with self._bed.prefilling(self.prefill.engine_processes):
            on_prefill, on_decode = map(_counting, self._engines)
            with _crossing_the_link(kv_bytes(len(prompt))):
                answer, first_token = time_first_token(self.decode.http, prompt)
        assert_pulled(transfer := self.fleet.transfer(answer), len(prompt))
        decoded = on_decode()
        assert decoded[TRANSFERRED] == len(prompt)
        prefill, last_token = _prefill_ms(on_prefill()), _prefill_ms(decoded)
        return Timing(answer.text, first_token, prefill, transfer.exposed_ms, last_token)


class Peer:
    """vllm-router in front of two engines with vLLM's own NixlConnector.

    NIXL chooses its transport at start-up, so there is a decode engine for each: shared memory,
    which is its best on one host, and TCP, which is the only one that a slow link slows.
    """

    name = "NixlConnector"

    def __init__(self, bed, links):
        self._bed = bed
        self._prefill = self._start("prefill", "sm,tcp")
        transports = {self._transport(link) for link in links}
        self._decodes = {tls: self._start(f"decode-{tls}", tls) for tls in transports}
        self._routers = {}
        bed.systems.append(self)

    def wait_ready(self):
        self._prefill.wait_ready()
        for tls, decode in self._decodes.items():
            decode.wait_ready()
            log = self._bed.logs / f"router-{tls}.log"
            router = self._bed.own(Router.disaggregating(log, self._prefill.url, decode.url))
            router.wait_ready()
            self._routers[tls] = router

    def time(self, prompt, link):
        set_link(link)
        tls, size = self._transport(link), kv_bytes(len(prompt))
        with self._bed.prefilling(family(self._prefill.popen.pid)):
            on_prefill = _counting(self._prefill.http)
            on_decode = _counting(self._decodes[tls].http, "vllm:nixl_xfer_time_seconds_count")
            with _crossing_the_link(size if LINKS[link] else 0):
                answer, first_token = time_first_token(self._routers[tls].http, prompt)
            prefilled, decoded = on_prefill(), on_decode()
        assert decoded[TRANSFERRED] == len(prompt), decoded
        assert decoded["vllm:nixl_bytes_transferred_sum"] == size, decoded
        # The read alone, without the hops before and after it that kvrelay's figure includes.
        exposed = 1000 * decoded["vllm:nixl_xfer_time_seconds_sum"]
        prefill, last_token = _prefill_ms(prefilled), _prefill_ms(decoded)
        return Timing(answer.text, first_token, prefill, exposed, last_token)

    @staticmethod
    def _transport(link):
        return "tcp" if LINKS[link] else "sm,tcp"

    def _start(self, name, tls):
        config = {
            "kv_connector": "NixlConnector",
            "kv_role": "kv_producer" if name == "prefill" else "kv_consumer",
            "kv_buffer_device": "cpu",
            "kv_connector_extra_config": {"num_threads": 0},
        }
        env = {
            "UCX_TLS": tls,
            "UCX_NET_DEVICES": "lo",
            "UCX_TCP_TX_SEG_SIZE": "128k",
            "UCX_TCP_RX_SEG_SIZE": "128k",
            # The engine and NIXL's thread share a core, where a spin lock wastes whole time slices.
            "UCX_USE_MT_MUTEX": "y",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        }
        args = [*self._bed.args(), "--kv-transfer-config", json.dumps(config)]
        args += ["--worker-extension-cls", "benchmarks.quiet_nixl.Extension"]
        return self._bed.engine(f"nixl-{name}", args, env)


def time_first_token(client, prompt):
    arrivals, start = [], time.perf_counter()
    body = {"model": "smollm", "prompt": prompt, "max_tokens": 1, "temperature": 0, "stream": True}
    answer = ask(client, body, lambda _: arrivals.append(time.perf_counter()))
    return answer, 1000 * (arrivals[0] - start)


def _counting(engine, *awaited):
    """Returns a function that gives what an engine has counted since, once one request is in."""
    before = metrics(engine)

    def counted():
        counts = metrics(engine) - before
        assert all(counts[name] == 1 for name in (f"{_PREFILL_SECONDS}_count", *awaited)), counts
        return counts

    return lambda: eventually(counted, timeout=20)


def _prefill_ms(counts):
    return 1000 * counts[f"{_PREFILL_SECONDS}_sum"]


@contextlib.contextmanager
def _crossing_the_link(size):
    before = loopback_bytes()
    yield
    assert loopback_bytes() - before >= size, "the KV did not cross the link"


def _assert_idle(processes):
    before = cpu_seconds(processes)
    time.sleep(1)
    assert cpu_seconds(processes) - before < 0.15, "something spins, and would slow the others"
