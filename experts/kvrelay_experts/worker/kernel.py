"""The thread that loads and computes, and the queue in front of it.

Calls are served in the order of their arrival. Each takes along the queued calls for its layer,
from whichever engine, since reading the experts' weights is most of a small call's cost. No call
is ever held back to wait for company.

Handing a decode step's call to another thread and back costs a good part of computing it. So a
quick call that finds the kernel idle runs on the thread that read it.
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
"""Well within any caller's timeout: a thread that computes cannot say that it is alive."""


class Refusal(Exception):
    """Why a caller is not served."""


class Experts(Protocol):
    """A shard in memory."""

    shapes: dict[str, LayerShape]
    max_tokens: int
    weight_bytes: int

    def compute(self, name: str, batch: Batch) -> torch.Tensor: ...


@dataclass(frozen=True, slots=True)
class Holding:
    shard: ExpertShard
    shapes: Mapping[str, LayerShape]


@dataclass(eq=False, slots=True)
class _Call:
    layer: str
    batch: Batch
    arrived: float = field(default_factory=time.monotonic)
    answer: Future[torch.Tensor] = field(default_factory=Future)


class Kernel:
    def __init__(self, load: Callable[[ExpertShard], Experts], metrics: Metrics) -> None:
        self.holding: Holding | None = None
        self.last_call = 0.0
        self.on_loaded: Callable[[], None] = lambda: None
        self._load = load
        self._metrics = metrics
        self._news = threading.Condition()
        self._queue: list[_Call] = []
        self._wanted: ExpertShard | None = None
        self._stopping = False
        self._experts: Experts | None = None
        self._at_work = threading.Lock()
        self._quick_tokens = 0
        self._computing_since = math.inf
        self._failures = 0
        # OpenMP would give each thread that computes a team of its own.
        self._any_thread_may_compute = torch.get_num_threads() == 1

    # For any thread.

    @property
    def fault(self) -> str:
        """Why this process is of no more use, if it is not."""
        if time.monotonic() - self._computing_since > MAX_BATCH_SECONDS:
            return f"the kernel has been on one batch for {MAX_BATCH_SECONDS:g} s"
        if self._failures >= MAX_FAILURES_IN_A_ROW:
            return f"the kernel has failed {MAX_FAILURES_IN_A_ROW} times in a row"
        return ""

    def assign(self, shard: ExpertShard) -> None:
        """From this moment, calls for the earlier shard are refused."""
        with self._news:
            self.holding, self._wanted = None, shard
            calls, self._queue = self._queue, []
            self._news.notify()
        for call in calls:
            call.answer.set_exception(Refusal("this worker has been given another shard"))

    def compute_if_quick(self, holding: Holding, layer: str, batch: Batch) -> torch.Tensor | None:
        """The answer, if nothing is ahead and the last batch was no smaller and quick."""
        if len(batch) > self._quick_tokens or self._queue or not self._at_work.acquire(False):
            return None
        try:
            self.last_call = time.monotonic()
            return self._compute(layer, batch, calls=1) if holding is self.holding else None
        finally:
            self._at_work.release()

    def submit(self, holding: Holding, layer: str, batch: Batch) -> Future[torch.Tensor]:
        call = _Call(layer, batch)
        with self._news:
            if holding is not self.holding:
                raise Refusal("this worker has been given another shard")
            self._queue.append(call)
            self.last_call = call.arrived
            self._news.notify()
        return call.answer

    def stop(self) -> None:
        with self._news:
            self._stopping = True
            self._news.notify()

    # On its own thread.

    def run(self) -> None:
        while True:
            with self._news:
                self._news.wait_for(lambda: self._queue or self._wanted or self._stopping)
                if self._stopping:
                    return
            with self._at_work:
                with self._news:
                    wanted, self._wanted = self._wanted, None
                    calls = [] if wanted else self._take_batch()
                if wanted:
                    self._replace(wanted)
                else:
                    self._serve(calls)

    def _replace(self, shard: ExpertShard) -> None:
        self._experts = None
        self._metrics.weight_bytes.set(0)
        self._experts = self._load(shard)
        self._metrics.weight_bytes.set(self._experts.weight_bytes)
        with self._news:
            if self._wanted is None:
                self.holding = Holding(shard, self._experts.shapes)
        self.on_loaded()

    def _take_batch(self) -> list[_Call]:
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

    # For whichever thread is at work.

    def _compute(self, layer: str, batch: Batch, calls: int) -> torch.Tensor:
        """In pieces, if an engine takes longer steps than this worker has planned memory for."""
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
