"""Calls the FFN workers, and repeats on a replica what fails.

An exchange returns the right answer or does not return. Raising would stop the engine, and a
made-up value would reach the prefix cache and other engines. So past the deadline it declares an
outage, on which the sidecar fails the engine's requests, and goes on waiting for a worker.

The engine's thread does every call itself and never dials. Workers that have failed are dialled
on other threads, so a dead one costs a step nothing after its first failure.
"""

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from opentelemetry.trace import Tracer

from kvrelay.v1.experts_pb2 import ExpertMap, ExpertUsage
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.errors import SetupError
from kvrelay_core.experts_config import ExpertsConfig
from kvrelay_experts.attention.replica import Dialer, Line, Refused, Replica
from kvrelay_experts.spans import ExchangeSpans
from kvrelay_experts.wire import Batch

logger = logging.getLogger("vllm.kvrelay")

_REDIAL_SECONDS = 0.2
_MAP_SECONDS = 0.001
"""The pause before a repeat, in which a map that is waiting for the lock gets it."""


@dataclass(frozen=True, slots=True)
class _Call:
    replica: Replica
    line: Line


class Pool:
    def __init__(
        self,
        config: ExpertsConfig,
        fingerprint: Mapping[str, str],
        credentials: ClusterCredentials,
        tracer: Tracer,
    ) -> None:
        self.outage = ""
        self.on_outage_change: Callable[[], None] = lambda: None
        self._config = config
        self._dialer = Dialer(fingerprint, credentials, config.timeout)
        self._spans = ExchangeSpans(tracer)
        # Held through an exchange, so that no other thread closes a line that has a call on it.
        self._changed = threading.Condition()
        self._replicas: list[Replica] = []
        self._by_layer: dict[str, list[list[Replica]]] = {}
        self._turn = 0
        self._layer, self._deadline = "", math.inf
        # Apart, so that an outage is reported while its exchange still waits on a socket.
        self._usage_lock = threading.Lock()
        self._usage = ExpertUsage()

    # For the link's thread.

    def update(self, latest: ExpertMap) -> None:
        with self._changed:
            known, self._replicas = self._replicas, []
            for entry in latest.replicas:
                replica = next((r for r in known if r.entry == entry), None)
                self._replicas.append(replica or Replica(entry))
                if replica is None:
                    self._start_dialling(self._replicas[-1], after=0)
            for replica in set(known) - set(self._replicas):
                replica.retired = True
                replica.hang_up()
            self._index()

    def take_usage(self) -> ExpertUsage:
        with self._usage_lock:
            usage, self._usage = self._usage, ExpertUsage()
            return usage

    # For the engine's thread.

    def exchange(
        self, layer: str, batch: Batch, runs: Sequence[range], meanwhile: Callable[[], None]
    ) -> torch.Tensor:
        """The experts' output for the rows in `runs`, and zeros for the others.

        Each run is a micro-batch. All are sent, then `meanwhile` is called, once, and only then
        is any answer awaited.
        """
        output = torch.zeros_like(batch.hidden)
        if not runs:
            meanwhile()
            return output
        began = time.monotonic()
        with self._changed, self._spans.exchange(layer, runs) as traceparent:
            self._layer, self._deadline = layer, math.inf
            for attempt in itertools.count():
                self._await_workers()
                sent = [
                    self._send(layer, line, batch[run], traceparent)
                    for line, run in enumerate(runs)
                ]
                if not attempt:
                    meanwhile()
                answered = [
                    self._receive(calls, output[run.start : run.stop])
                    for run, calls in zip(runs, sent, strict=True)
                ]
                runs = [run for run, done in zip(runs, answered, strict=True) if not done]
                if not runs:
                    break
                self._changed.wait(_MAP_SECONDS)
            self._set_outage("")
        with self._usage_lock:
            self._usage.wait_seconds += time.monotonic() - began
        return output

    def _slices(self, layer: str) -> list[list[Replica]]:
        return self._by_layer.get(layer) or [[]]

    def _is_reachable(self) -> bool:
        return all(self._slices(self._layer))

    def _await_workers(self) -> None:
        if self._is_reachable():
            return
        self._note_delay(since=time.monotonic())
        if not self._changed.wait_for(self._is_reachable, self._deadline - time.monotonic()):
            self._set_outage(self.outage or self._explain())
            self._changed.wait_for(self._is_reachable)

    def _note_delay(self, since: float) -> None:
        """The deadline runs from an exchange's first setback. A worker that is slow is none."""
        self._deadline = min(self._deadline, since + self._config.deadline)
        if time.monotonic() >= self._deadline:
            self._set_outage(self.outage or self._explain())

    def _send(self, layer: str, line: int, batch: Batch, traceparent: str) -> list[_Call | None]:
        """One call to each slice of the layer. None stands for one that could not be made."""
        self._turn += 1
        calls: list[_Call | None] = []
        for replicas in self._slices(layer):
            call = None
            if replicas:
                replica = replicas[self._turn % len(replicas)]
                try:
                    replica.lines[line].send(layer, batch, traceparent)
                    call = _Call(replica, replica.lines[line])
                except OSError as error:
                    self._lose(replica, error)
            calls.append(call)
        return calls

    def _receive(self, calls: Sequence[_Call | None], output: torch.Tensor) -> bool:
        """Sum the slices' answers, in their order. Each is read even if another has failed."""
        answered = 0
        for index, call in enumerate(calls):
            if call is None or not call.replica.lines:
                continue
            part = torch.empty_like(output) if index else output
            try:
                call.line.receive_into(part)
            except OSError as error:
                self._lose(call.replica, error)
                continue
            if index:
                output += part
            answered += 1
        with self._usage_lock:
            self._usage.calls += answered
            self._usage.tokens += answered * output.shape[0]
        return answered == len(calls)

    def _lose(self, replica: Replica, error: OSError) -> None:
        cause, replica.problem = _describe(error)
        logger.warning("FFN worker %s %s: repeating the call", replica.entry.id, replica.problem)
        with self._usage_lock:
            self._usage.retries[cause] += 1
        self._spans.retry(replica.entry.id, cause)
        replica.hang_up()
        self._index()
        self._start_dialling(replica, after=_REDIAL_SECONDS)
        silence = self._config.timeout if cause == "timeout" else 0
        self._note_delay(since=time.monotonic() - silence)

    def _explain(self) -> str:
        layer = self._layer
        problems = [
            f"{replica.entry.id} {replica.problem}"
            for replica in self._replicas
            if layer in replica.entry.shard.layers and not replica.lines
        ]
        why = "; ".join(problems) or "its shard has no replica"
        return f"no FFN worker has answered for {layer} in {self._config.deadline:g} s ({why})"

    def _set_outage(self, outage: str) -> None:
        if outage != self.outage:
            logger.warning("%s", outage or "The FFN workers answer again")
            self.outage = outage
            self.on_outage_change()

    # For any thread that holds the lock.

    def _index(self) -> None:
        """By layer and slice, the replicas that can be called now."""
        self._by_layer = {}
        for replica in self._replicas:
            shard = replica.entry.shard
            for layer in shard.layers if replica.lines else ():
                slices = self._by_layer.setdefault(layer, [[] for _ in range(shard.slices)])
                if shard.slice < shard.slices == len(slices):
                    slices[shard.slice].append(replica)
        self._changed.notify_all()

    def _start_dialling(self, replica: Replica, after: float) -> None:
        thread = threading.Timer(after, self._dial, [replica])
        thread.name, thread.daemon = "kvrelay-dial", True
        thread.start()

    # On a thread of its own.

    def _dial(self, replica: Replica) -> None:
        while not replica.retired:
            with ExitStack() as opened:
                lines = []
                try:
                    for _ in range(self._config.micro_batches):
                        lines.append(self._dialer.dial(replica.entry))
                        opened.callback(lines[-1].close)
                except (OSError, SetupError) as error:
                    replica.problem = _describe(error)[1]
                else:
                    with self._changed:
                        if not replica.retired:
                            opened.pop_all()
                            replica.lines = lines
                            self._index()
                    return
            time.sleep(_REDIAL_SECONDS)


def _describe(error: Exception) -> tuple[str, str]:
    """A failure's cause for metrics, and for people."""
    if isinstance(error, Refused):
        return "refused", f"refused: {error}"
    if isinstance(error, TimeoutError | BlockingIOError):
        return "timeout", "timed out"
    return "link", f"failed: {getattr(error, 'strerror', None) or error}"
