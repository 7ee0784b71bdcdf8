"""Ways to catch a real transfer at a known point."""

import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from kvrelay.v1.admin_pb2 import TransferFilter
from tests.engines.processes import eventually
from tests.kv_proxy import Cut


def background(function, *args, **kwargs):
    threads = ThreadPoolExecutor(1)
    future = threads.submit(function, *args, **kwargs)
    threads.shutdown(wait=False)
    return future


def cut_at(token, layer):
    """A KV rule, for a fleet or for one proxy."""

    def rule(*arguments):
        passing = arguments[-1]
        if passing.read.chunk.end_token > token and passing.index == layer:
            raise Cut

    return rule


class Hold:
    """A KV rule that stops the first transfer to reach a token position, until it is let go."""

    def __init__(self, fleet, at_token):
        self._fleet = fleet
        self._at_token = at_token
        self._first = threading.Lock()
        self._reached = threading.Event()
        self._released = threading.Event()

    def __call__(self, source, passing):
        if passing.read.chunk.start_token >= self._at_token and self._first.acquire(False):
            self._reached.set()
            self._released.wait(120)

    def caught(self):
        """The transfer that is held, once the control plane knows all that has arrived."""

        def known():
            live = list(self._fleet.admin.transfers(TransferFilter(live=True)))
            assert [transfer.tokens_pulled for transfer in live] == [self._at_token], live
            return live[0]

        assert self._reached.wait(120)
        return eventually(known)

    def release(self):
        self._released.set()


@contextlib.contextmanager
def holding(fleet, at_token):
    hold = Hold(fleet, at_token)
    with fleet.kv_rule(hold):
        try:
            yield hold
        finally:
            hold.release()


@contextlib.contextmanager
def client_that_leaves(instance, body):
    data = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(data)}\r\n"
    with socket.create_connection((instance.http.base_url.host, instance.http.base_url.port)) as s:
        s.sendall(f"{head}content-type: application/json\r\n\r\n".encode() + data)
        yield s


class Traffic:
    """Calls `one(n)` from a few threads until the block ends, and keeps what each returned."""

    def __init__(self, one, threads=3, pause=0.0, first=0):
        self.results = []
        self._one, self._pause = one, pause
        self._count = iter(range(first, first + 100_000))
        self._done = threading.Event()
        self._workers = [background(self._work) for _ in range(threads)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._done.set()
        for worker in self._workers:
            worker.result()

    def wait_for_more(self, count):
        """The next `count` results."""
        start = len(self.results)

        def enough():
            for worker in self._workers:
                if worker.done() and worker.exception():
                    raise RuntimeError("a request failed") from worker.exception()
            assert len(self.results) >= start + count

        eventually(enough, timeout=240)
        return self.results[start:]

    def _work(self):
        for n in self._count:
            if self._done.wait(self._pause):
                return
            self.results.append(self._one(n))
