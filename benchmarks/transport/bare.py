"""The least code that moves the blocks, with everything prepared in advance."""

import os
import secrets
from contextlib import contextmanager
from unittest import mock

from benchmarks.transport.blocks import BLOCK_BYTES
from kvrelay_connector.transport.nixl.agent import nixl_bindings


@contextmanager
def ucx_settings(**settings):
    """UCX reads these whenever an agent is made."""
    settings = {"NET_DEVICES": "lo", **settings}
    with mock.patch.dict(os.environ, {f"UCX_{name}": value for name, value in settings.items()}):
        yield


def socket_loop(call, layers):
    for segments in layers:
        while segments:
            size = call(segments)
            whole = 0
            while whole < len(segments) and size >= len(segments[whole]):
                size -= len(segments[whole])
                whole += 1
            segments = segments[whole:]
            if size:
                segments[0] = segments[0][size:]


class NixlEnd:
    """Both ends spin while bytes move, which is NIXL's fastest way, and only then."""

    def __init__(self, blocks, settings):
        self._nixl = nixl = nixl_bindings()
        self._blocks = blocks
        self._name = secrets.token_hex(8)
        config = nixl.nixlAgentConfig()
        config.useProgThread = False
        with ucx_settings(**settings):
            self._agent = nixl.nixlAgent(self._name, config)
            self._agent.createBackend("UCX", {})
        regions = [(layer.data_ptr(), len(layer), 0, "") for layer in blocks.cache.allocations]
        self._agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, regions))

    def introduction(self):
        return self._name, self._agent.getLocalMD(), self._blocks.addresses

    def prepare(self, operation, name, metadata, addresses):
        """A handle for each layer, which every round posts again."""
        self._agent.loadRemoteMD(metadata)
        operation = getattr(self._nixl, f"NIXL_{operation}")
        self._handles = [
            self._agent.createXferReq(operation, self._list(ours), self._list(theirs), name)
            for ours, theirs in zip(self._blocks.addresses, addresses, strict=True)
        ]

    def move(self, layers_in_flight):
        for index, handle in enumerate(self._handles):
            if index >= layers_in_flight:
                self._wait(self._handles[index - layers_in_flight])
            self._agent.postXferReq(handle)
        for handle in self._handles[-layers_in_flight:]:
            self._wait(handle)

    def answer_until(self, is_over):
        while not is_over():
            for _ in range(20):
                self._agent.getNotifs({})

    def _list(self, addresses):
        rows = [(address, BLOCK_BYTES, 0) for address in addresses]
        return self._nixl.nixlXferDList(self._nixl.DRAM_SEG, rows)

    def _wait(self, handle):
        while self._agent.getXferStatus(handle) != self._nixl.NIXL_SUCCESS:
            pass
