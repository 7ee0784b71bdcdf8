"""The real client, server and executor on loopback, with simple arithmetic as the experts."""

import socket
import threading
from contextlib import ExitStack, closing

import torch
from opentelemetry.trace import NoOpTracer

from kvrelay.v1.experts_pb2 import ExpertMap, ExpertReplica, ExpertShard
from kvrelay_core.credentials import ClusterCredentials, Token
from kvrelay_core.experts_config import ExpertsConfig
from kvrelay_experts.attention.ffn_client import FfnClient
from kvrelay_experts.attention.split import micro_batches
from kvrelay_experts.wire import Batch, LayerShape
from kvrelay_experts.worker.executor import ShardExecutor
from kvrelay_experts.worker.metrics import Metrics
from kvrelay_experts.worker.server import CallServer
from tests.engines.processes import eventually

HIDDEN, TOP_K, EXPERTS = 16, 2, 4
FINGERPRINT = {"weights": "w"}
WHOLE = ExpertShard(layers=["a", "b"], slices=1)


def routed(tokens, dtype=torch.float32):
    ids = torch.randint(EXPERTS, (tokens, TOP_K), dtype=torch.int32)
    return Batch(torch.randn(tokens, HIDDEN).to(dtype), torch.rand(tokens, TOP_K), ids)


def expected(batch):
    scale = (batch.weights * (batch.ids + 1)).sum(1, keepdim=True)
    return (batch.hidden * scale).to(batch.hidden.dtype)


class FakeExperts:
    max_tokens = 64
    weight_bytes = 1

    def __init__(self, shard, dtype):
        self.shapes = dict.fromkeys(shard.layers, LayerShape(HIDDEN, TOP_K, EXPERTS, dtype))
        self.batches = []
        self.hook = lambda: None
        self._shard = shard

    def compute(self, name, batch):
        self.batches.append((name, len(batch)))
        self.hook()
        # Each slice has a different part of the answer, so none can stand in for another.
        mine = torch.arange(HIDDEN) % self._shard.slices == self._shard.slice
        return expected(batch) * mine


class Worker:
    def __init__(self, rig, name, shard, fingerprint, dtype):
        self.metrics, self.experts = Metrics(), FakeExperts(shard, dtype)
        self.executor = ShardExecutor(lambda _: self.experts, self.metrics)
        self.listener = rig.enter_context(socket.create_server(("127.0.0.1", 0)))
        address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.entry = ExpertReplica(id=name, address=address, shard=shard)
        self.server = CallServer(
            self.listener, self.executor, fingerprint, rig.credentials, self.metrics, rig.tracer
        )
        loaded = threading.Event()
        self.executor.on_loaded = loaded.set
        self.executor.assign(shard)
        threading.Thread(target=self.executor.run, daemon=True).start()
        assert loaded.wait(30)

    def metric(self, name):
        return self.metrics.registry.get_sample_value(f"kvrelay_ffn_{name}")

    def close(self):
        self.server.close()
        self.executor.stop()


class Rig(ExitStack):
    def __init__(self):
        super().__init__()
        self.credentials = ClusterCredentials(Token("sesame"))
        self.tracer = NoOpTracer()
        self.workers = []

    def worker(self, shard=WHOLE, fingerprint=FINGERPRINT, dtype=torch.float32):
        worker = Worker(self, f"f{len(self.workers)}", shard, fingerprint, dtype)
        self.workers.append(self.enter_context(closing(worker)))
        return worker

    def client(self, *entries, connected=True, **settings):
        config = ExpertsConfig(**{"timeout": 30, "deadline": 60} | settings)
        client = FfnClient(config, FINGERPRINT, self.credentials, self.tracer)
        self.callback(client.update, ExpertMap())
        client.update(ExpertMap(replicas=entries or [worker.entry for worker in self.workers]))
        if connected:
            until(lambda: all(replica.channels for replica in client._replicas))
        return client


def exchange(client, batch, count=1, layer="a", while_waiting=lambda: None):
    return client.exchange(layer, batch, micro_batches(len(batch), count, None), while_waiting)


def until(condition):
    def holds():
        assert condition()

    eventually(holds, interval=0.005)
