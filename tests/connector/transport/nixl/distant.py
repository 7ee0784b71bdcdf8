"""A source in a process of its own, which can be frozen and killed."""

import multiprocessing
import threading

import psutil

from tests.connector.workers import Worker, chunk
from tests.engines.processes import freeze
from tests.kv_proxy import KvProxy

# A layer of these is more than the kernel's buffers hold, so a peer's answer gets stuck in them.
LARGE = {"transport": "nixl", "blocks": 4, "block_bytes": 4 << 20}
WHOLE = chunk(0, 8, [2, 0])


def serve(pipe):
    p = Worker(**LARGE)
    for layer in p.blocks:
        layer.fill_(7)
    p.compute(WHOLE)
    pipe.send((p.address, p.topology))
    pipe.recv()


class Distant:
    order = Worker.order

    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=[theirs], daemon=True)
        self.process.start()
        theirs.close()
        address, self.topology = self._pipe.recv()
        self.proxy = KvProxy(address)
        self.address = self.proxy.address

    def freeze_at_next_layer(self, reads=1):
        """The reader still hears that the layer is ready, and starts reads that cannot end."""
        frozen = threading.Event()

        def strike():
            self.proxy.rule = None
            freeze([psutil.Process(self.process.pid)])
            frozen.set()

        barrier = threading.Barrier(reads, strike, timeout=30)
        self.proxy.rule = lambda _: barrier.wait()
        return frozen

    def close(self):
        self.process.kill()
        self.process.join()
        self.proxy.close()
