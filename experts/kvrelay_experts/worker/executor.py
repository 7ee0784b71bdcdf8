"""The thread that loads a shard and computes calls, and the queue in front of it.

Calls are served in order of arrival. The first in the queue is batched with the other queued calls
for the same layer, from any engine, since reading the experts' weights is most of a small call's
cost. No call is ever delayed in order to fill a batch.

Handing a decode step's call to another thread and back costs a good part of computing it. So if the
executor is idle, a call that is expected to be quick runs on the thread that read it.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

import torch

from kvrelay.v1.experts_pb2 import ExpertShard
from kvrelay_experts.wire import Batch, LayerShape
from kvrelay_experts.worker.metrics import Metrics

log = logging.getLogger(__name__)

MAX_BATCH_SECONDS = 120.0
MAX_FAILURES_IN_A_ROW = 20
_QUICK_SECONDS = 0.025
"""A quick call must end well within any caller's timeout, because a connection's thread sends no
keep-alives while it computes."""


class Refusal(Exception):
    """A caller cannot be served. The message is sent to it as the reason."""


class Experts(Protocol):
    """A loaded shard. `model.LoadedShard` is the real one."""

    shapes: dict[str, LayerShape]
    max_tokens: int
    weight_bytes: int

    def compute(self, name: str, batch: Batch) -> torch.Tensor: ...


@dataclass(frozen=True, slots=True)
class ServedShard:
    """One load of a shard.

    A connection keeps the object that it was admitted for, and is refused as soon as the executor
    serves any other.
    """

    shard: ExpertShard
    shapes: Mapping[str, LayerShape]


@dataclass(eq=False, slots=True)
class _Call:
    layer: str
    batch: Batch
    arrived: float = field(default_factory=time.monotonic)
    answer: Future[torch.Tensor] = field(default_factory=Future)


class ShardExecutor:
    """Holds one shard of the experts, and runs vLLM's kernel on the calls for it."""

    def __init__(self, load: Callable[[ExpertShard], Experts], metrics: Metrics) -> None:
        self.served: ServedShard | None = None
        """None from the moment that a shard is assigned until it has been loaded."""
        self.last_call = 0.0
        """The monotonic time at which the latest call arrived."""
        self.on_loaded: Callable[[], None] = lambda: None
        self._load = load
        self._metrics = metrics
        self._changed = threading.Condition()
        """Guards `served`, `_queue`, `_to_load` and `_stopping`."""
        self._queue: list[_Call] = []
        self._to_load: ExpertShard | None = None
        self._stopping = False
        self._experts: Experts | None = None
        self._compute_lock = threading.Lock()
        """Held by the one thread that is loading or computing."""
        self._quick_tokens = 0
        """The size of the last batch if that was quick, and otherwise 0."""
        self._computing_since = math.inf
        self._failures = 0
        self._any_thread_may_compute = torch.get_num_threads() == 1
        """False with several torch threads, as OpenMP would start a thread pool for each caller."""

    # For any thread.

    @property
    def fault(self) -> str:
        """Why this process can no longer serve and must exit, or "" if it is healthy."""
        if time.monotonic() - self._computing_since > MAX_BATCH_SECONDS:
            return f"the kernel has been on one batch for {MAX_BATCH_SECONDS:g} s"
        if self._failures >= MAX_FAILURES_IN_A_ROW:
            return f"the kernel has failed {MAX_FAILURES_IN_A_ROW} times in a row"
        return ""

    def assign(self, shard: ExpertShard) -> None:
        """Begin to load another shard. From this moment, calls for the earlier one are refused."""
        with self._changed:
            self.served, self._to_load = None, shard
            calls, self._queue = self._queue, []
            self._changed.notify()
        for call in calls:
            call.answer.set_exception(Refusal("this worker has been given another shard"))

    def compute_if_quick(
        self, served: ServedShard, layer: str, batch: Batch
    ) -> torch.Tensor | None:
        """Compute on the calling thread, or return None if the call must be submitted instead.

        A call is computed here only if the executor is idle, and the last batch was quick and at
        least as large.
        """
        if len(batch) > self._quick_tokens or self._queue or not self._compute_lock.acquire(False):
            return None
        try:
            self.last_call = time.monotonic()
            return self._compute(layer, batch, calls=1) if served is self.served else None
        finally:
            self._compute_lock.release()

    def submit(self, served: ServedShard, layer: str, batch: Batch) -> Future[torch.Tensor]:
        call = _Call(layer, batch)
        with self._changed:
            if served is not self.served:
                raise Refusal("this worker has been given another shard")
            self._queue.append(call)
            self.last_call = call.arrived
            self._changed.notify()
        return call.answer

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()

    # On its own thread.

    def run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._to_load or self._stopping)
                if self._stopping:
                    return
            with self._compute_lock:
                with self._changed:
                    to_load, self._to_load = self._to_load, None
                    calls = [] if to_load else self._take_batch()
                if to_load:
                    self._load_shard(to_load)
                else:
                    self._serve(calls)

    def _load_shard(self, shard: ExpertShard) -> None:
        self._experts = None
        self._metrics.weight_bytes.set(0)
        self._experts = self._load(shard)
        self._metrics.weight_bytes.set(self._experts.weight_bytes)
        with self._changed:
            if self._to_load is None:
                self.served = ServedShard(shard, self._experts.shapes)
        self.on_loaded()

    def _take_batch(self) -> list[_Call]:
        """Dequeue the first call, and as many others for its layer as fit in one batch."""
        assert self._experts
        taken, left = self._queue[:1], []
        room = self._experts.max_tokens - len(taken[0].batch)
        for call in self._queue[1:]:
            if call.layer == taken[0].layer and len(call.batch) <= room:
                taken.append(call)
                room -= len(call.batch)
            else:
                left.append(call)
        self._queue = left
        return taken

    def _serve(self, calls: Sequence[_Call]) -> None:
        began = time.monotonic()
        for call in calls:
            self._metrics.queued.observe(began - call.arrived)
        batches = [call.batch for call in calls]
        try:
            output = self._compute(calls[0].layer, Batch.joined(batches), len(calls))
        except Refusal as refusal:
            for call in calls:
                call.answer.set_exception(refusal)
            return
        for call, rows in zip(calls, output.split([len(b) for b in batches]), strict=True):
            call.answer.set_result(rows)

    # For the thread that holds `_compute_lock`.

    def _compute(self, layer: str, batch: Batch, calls: int) -> torch.Tensor:
        """Run the kernel, in pieces if the batch is larger than this worker has memory for."""
        experts, metrics = self._experts, self._metrics
        assert experts
        rows, step, began = range(len(batch)), experts.max_tokens, time.monotonic()
        self._computing_since = began
        try:
            parts = [experts.compute(layer, batch[rows[at : at + step]]) for at in rows[::step]]
        except Exception as error:
            log.exception("the kernel failed on %d tokens of %s", len(rows), layer)
            self._failures += 1
            raise Refusal(f"the kernel failed: {error}") from error
        finally:
            self._computing_since = math.inf
        self._failures = 0
        took = time.monotonic() - began
        if self._any_thread_may_compute:
            self._quick_tokens = len(rows) if took < _QUICK_SECONDS else 0
        metrics.compute.inc(took)
        metrics.batches.inc()
        metrics.calls.inc(calls)
        metrics.tokens.inc(len(rows))
        return parts[0] if len(parts) == 1 else torch.cat(parts)
