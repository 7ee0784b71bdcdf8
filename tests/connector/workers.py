"""Real connector workers over plain memory, driven by hand in place of an engine."""

import os
import time

import torch

from kvrelay.v1 import connector_pb2 as pb
from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.layout.read_plan import topology_of
from kvrelay_connector.memory.tensors import KvCache
from kvrelay_connector.state.messages import Begin, Grant, Order
from kvrelay_connector.worker.connector_worker import ConnectorWorker
from kvrelay_core.address import Address, listen
from kvrelay_core.credentials import ClusterCredentials
from tests.connector.dense import dense_map

BLOCK_SIZE = 4
LAYERS = 3


def chunk(start, end, block_ids):
    run = types.BlockRun(first_index=start // BLOCK_SIZE, block_ids=block_ids)
    return types.Chunk(start_token=start, end_token=end, blocks=[run])


def load(block_ids, transfer_id="t"):
    """A request that waits for these blocks, all of them full."""
    tokens = len(block_ids) * BLOCK_SIZE
    return Begin(transfer_id, "r", chunk(0, tokens, block_ids).blocks, 0, tokens)


class Worker(ConnectorWorker):
    """`staged` makes a Memory of its allocations, which are first moved to `device`."""

    def __init__(
        self,
        credentials=None,
        host="127.0.0.1",
        blocks=16,
        block_bytes=1000,
        transport="tcp",
        device="cpu",
        staged=lambda allocations: None,
    ):
        self.memory = [bytearray(os.urandom(blocks * block_bytes)) for _ in range(LAYERS)]
        tensors = [torch.frombuffer(layer, dtype=torch.uint8).to(device) for layer in self.memory]
        self.blocks = [tensor.view(blocks, block_bytes) for tensor in tensors]
        listener = listen("the test", Address(host, 0))
        self.address = Address(host, listener.getsockname()[1])
        self._results = []
        cache = dense_map(LAYERS, BLOCK_SIZE, block_bytes)
        self.topology = topology_of([cache.description])
        super().__init__(
            KvCache(cache, tensors, {}),
            listener,
            credentials or ClusterCredentials(),
            incarnation="life",
            tp_rank=0,
            transport=transport,
            memory=staged(tensors),
        )

    def contents(self, block_ids):
        return [layer[list(block_ids)].cpu().numpy().tobytes() for layer in self.blocks]

    def compute(self, *chunks):
        """A step for each chunk, under the lease that `order` names."""
        for piece in chunks:
            self.apply([Grant("l", "secret", piece)])
            self.publisher.finish_step()

    def order(self, *chunks, via=None, silence_timeout=30, **fields):
        """An order to read from this worker."""
        defaults = {
            "transfer_id": "t",
            "attempt": 1,
            "lease_id": "l",
            "read_token": "secret",
            "incarnation": "life",
            "ranks": [types.Rank(address=str(via or self.address))],
            "topology": self.topology,
        }
        return Order(pb.PullOrder(chunks=chunks, **defaults | fields), silence_timeout)

    def next(self, kind):
        """Wait for this worker's next result of one kind."""
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            self._results += self.puller.take_results()
            for result in self._results:
                if isinstance(result, kind):
                    self._results.remove(result)
                    return result
            time.sleep(0.002)
        raise AssertionError(f"no {kind.__name__} among {self._results}")
