"""Real worker halves over plain memory, driven by hand in place of an engine."""

import os
import time

import torch

from kvrelay.v1 import connector_pb2 as pb
from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.caches import KvCache
from kvrelay_connector.messages import Order
from kvrelay_connector.worker.half import WorkerHalf
from kvrelay_core.address import Address, listen
from kvrelay_core.credentials import ClusterCredentials
from tests.connector.dense import dense_map

BLOCK_SIZE = 4
LAYERS = 3


def chunk(start, end, block_ids):
    run = types.BlockRun(first_index=start // BLOCK_SIZE, block_ids=block_ids)
    return types.Chunk(start_token=start, end_token=end, blocks=[run])


class Worker(WorkerHalf):
    def __init__(self, credentials=None, host="127.0.0.1", blocks=16, block_bytes=1000):
        self.memory = [bytearray(os.urandom(blocks * block_bytes)) for _ in range(LAYERS)]
        self._block_bytes = block_bytes
        allocations = [torch.frombuffer(layer, dtype=torch.uint8) for layer in self.memory]
        listener = listen("the test", Address(host, 0))
        self.address = Address(host, listener.getsockname()[1])
        self._results = []
        super().__init__(
            KvCache(dense_map(LAYERS, BLOCK_SIZE, block_bytes), allocations, {}),
            listener,
            credentials or ClusterCredentials(),
            incarnation="life",
            tp_rank=0,
        )

    def contents(self, block_ids):
        spans = [slice(b * self._block_bytes, (b + 1) * self._block_bytes) for b in block_ids]
        return [b"".join(layer[span] for span in spans) for layer in self.memory]

    def order(self, *chunks, via=None, silence_timeout=30, **fields):
        """An order to read from this worker."""
        defaults = {
            "transfer_id": "t",
            "attempt": 1,
            "lease_id": "l",
            "read_token": "secret",
            "incarnation": "life",
            "ranks": [types.Rank(address=str(via or self.address))],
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
