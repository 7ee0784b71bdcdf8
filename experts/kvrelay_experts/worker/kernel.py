"""The one thread that loads and computes, and the queue in front of it.

Calls are served in the order of their arrival. Each takes along the queued calls for its layer,
from whichever engine, since reading the experts' weights is most of a small call's cost. No call
is ever held back to wait for company.
"""

import logging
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

    # For any thread.

    def assign(self, shard: ExpertShard) -> None:
        """From this moment, calls for the earlier shard are refused."""
        with self._news:
            self.holding, self._wanted = None, shard
            calls, self._queue = self._queue, []
            self._news.notify()
        for call in calls:
            call.answer.set_exception(Refusal("this worker has been given another shard"))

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
        began, sizes = time.monotonic(), [len(call.batch) for call in calls]
        try:
            output = self._compute(calls[0].layer, Batch.joined([call.batch for call in calls]))
        except Exception as error:
            log.exception("the kernel failed on %d tokens of %s", sum(sizes), calls[0].layer)
            for call in calls:
                call.answer.set_exception(Refusal(f"the kernel failed: {error}"))
            return
        metrics = self._metrics
        metrics.compute.inc(time.monotonic() - began)
        metrics.batches.inc()
        metrics.calls.inc(len(calls))
        metrics.tokens.inc(sum(sizes))
        answers = output.split(sizes) if len(calls) > 1 else [output]
        for call, rows in zip(calls, answers, strict=True):
            metrics.queued.observe(began - call.arrived)
            call.answer.set_result(rows)

    def _compute(self, layer: str, batch: Batch) -> torch.Tensor:
        """In pieces, if an engine takes longer steps than this worker has planned memory for."""
        assert self._experts
        rows, step = range(len(batch)), self._experts.max_tokens
        parts = [self._experts.compute(layer, batch[rows[at : at + step]]) for at in rows[::step]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)
