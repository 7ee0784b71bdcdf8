"""Stand-ins for a GPU, on CPU tensors. Each takes all the liberty that a real one may."""

import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Event:
    stream: Any
    position: int

    def wait(self):
        self.stream.reach(self.position)


class LateStream:
    """Does nothing until somebody waits for it, which exposes a missing wait."""

    def __init__(self):
        self.pending = deque()
        self.submitted = 0
        self._lock = threading.Lock()

    def submit(self, work):
        self.pending.append(work)
        self.submitted += 1
        return Event(self, self.submitted)

    def reach(self, position):
        with self._lock:
            while self.submitted - len(self.pending) < position:
                self.pending.popleft()()


class EarlyStream(LateStream):
    """Does everything at once, which exposes a copy into a buffer that is still in use."""

    def submit(self, work):
        event = super().submit(work)
        event.wait()
        return event


class EngineStream:
    """Runs its queued kernels only when the test says so."""

    def __init__(self):
        self.pending = deque()
        self.done = 0
        self._changed = threading.Condition()

    def run(self, kernels):
        with self._changed:
            for _ in range(kernels):
                self.pending.popleft()()
                self.done += 1
            self._changed.notify_all()

    def reach(self, position):
        with self._changed:
            assert self._changed.wait_for(lambda: self.done >= position, 30)


class FakeDevice:
    def __init__(self, stream_kind=LateStream):
        self.engine = EngineStream()
        self.streams = []
        self.pinned_bytes = 0
        self.marks = 0
        self._stream_kind = stream_kind

    def mark(self):
        self.marks += 1
        return Event(self.engine, self.engine.done + len(self.engine.pending))

    def side_stream(self):
        self.streams.append(self._stream_kind())
        return self.streams[-1]

    def pinned(self, size):
        self.pinned_bytes += size
        return torch.empty(size, dtype=torch.uint8)
