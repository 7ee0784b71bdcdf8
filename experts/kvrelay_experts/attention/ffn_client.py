"""Calls the FFN workers, and repeats a failed call on a replica.

An *exchange* is all the calls for one layer in one step. It either returns the right answer or does
not return: raising would stop the engine, and a made-up value would reach the prefix cache and
other engines. So once its deadline has passed it declares an *outage*, which makes the sidecar fail
the engine's requests, and it goes on waiting for a worker.

The engine's thread makes every call itself, but never connects. Workers are dialled on other
threads, so after its first failure a dead worker costs a step nothing.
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
from kvrelay_experts.attention.replica import CallChannel, Dialer, Refused, Replica
from kvrelay_experts.spans import ExchangeSpans
from kvrelay_experts.wire import Batch

logger = logging.getLogger("vllm.kvrelay")

_REDIAL_SECONDS = 0.2
_RETRY_PAUSE_SECONDS = 0.001
"""Before a retry the lock is released for this long, so that a waiting map update can take it."""


@dataclass(frozen=True, slots=True)
class _Call:
    """A call that has been sent, and whose answer has not been read."""

    replica: Replica
    channel: CallChannel


class FfnClient:
    """One attention rank's client for the whole pool of FFN workers."""

    def __init__(
        self,
        config: ExpertsConfig,
        fingerprint: Mapping[str, str],
        credentials: ClusterCredentials,
        tracer: Tracer,
    ) -> None:
        self.outage = ""
        """Why the current exchange is past its deadline, or "" if there is no outage."""
        self.on_outage_change: Callable[[], None] = lambda: None
        self._config = config
        self._dialer = Dialer(fingerprint, credentials, config.timeout)
        self._spans = ExchangeSpans(tracer)
        self._changed = threading.Condition()
        """Guards the replicas, and is notified when they change. An exchange holds it throughout,
        so that no other thread closes a channel with a call in flight."""
        self._replicas: list[Replica] = []
        self._by_layer: dict[str, list[list[Replica]]] = {}
        """For each layer and each slice of it, the replicas that are connected."""
        self._round_robin = 0
        self._layer, self._deadline = "", math.inf
        self._usage_lock = threading.Lock()
        """Separate from `_changed`, so that the link can report an outage while the exchange is
        still blocked on a socket."""
        self._usage = ExpertUsage()

    # For the link's thread.

    def update(self, latest: ExpertMap) -> None:
        """Adopt a new map: dial the workers that are new in it, and disconnect those that left."""
        with self._changed:
            known, self._replicas = self._replicas, []
            for entry in latest.replicas:
                replica = next((r for r in known if r.entry == entry), None)
                self._replicas.append(replica or Replica(entry))
                if replica is None:
                    self._start_dialling(self._replicas[-1], after=0)
            for replica in set(known) - set(self._replicas):
                replica.removed = True
                replica.disconnect()
            self._reindex()

    def take_usage(self) -> ExpertUsage:
        """The usage since the last call of this method."""
        with self._usage_lock:
            usage, self._usage = self._usage, ExpertUsage()
            return usage

    # For the engine's thread.

    def exchange(
        self, layer: str, batch: Batch, ranges: Sequence[range], while_waiting: Callable[[], None]
    ) -> torch.Tensor:
        """The experts' output for the rows in `ranges`, and zeros for the other rows.

        Each range is a micro-batch. All are sent, then `while_waiting` is called exactly once, and
        only then is any answer awaited.
        """
        output = torch.zeros_like(batch.hidden)
        if not ranges:
            while_waiting()
            return output
        began = time.monotonic()
        with self._changed, self._spans.exchange(layer, ranges) as traceparent:
            self._layer, self._deadline = layer, math.inf
            for attempt in itertools.count():
                self._await_workers()
                sent = [
                    self._send(layer, index, batch[rows], traceparent)
                    for index, rows in enumerate(ranges)
                ]
                if not attempt:
                    while_waiting()
                answered = [
                    self._receive(calls, output[rows.start : rows.stop])
                    for rows, calls in zip(ranges, sent, strict=True)
                ]
                ranges = [rows for rows, done in zip(ranges, answered, strict=True) if not done]
                if not ranges:
                    break
                self._changed.wait(_RETRY_PAUSE_SECONDS)
            self._set_outage("")
        with self._usage_lock:
            self._usage.wait_seconds += time.monotonic() - began
        return output

    def _slices(self, layer: str) -> list[list[Replica]]:
        return self._by_layer.get(layer) or [[]]

    def _is_reachable(self) -> bool:
        return all(self._slices(self._layer))

    def _await_workers(self) -> None:
        """Wait until every slice of the current layer has a connected replica."""
        if self._is_reachable():
            return
        self._note_delay(since=time.monotonic())
        if not self._changed.wait_for(self._is_reachable, self._deadline - time.monotonic()):
            self._set_outage(self.outage or self._describe_outage())
            self._changed.wait_for(self._is_reachable)

    def _note_delay(self, since: float) -> None:
        """Start the exchange's deadline at its first failure, and declare an outage after it.

        A worker that is slow but sends keep-alives has not failed, and starts no deadline.
        """
        self._deadline = min(self._deadline, since + self._config.deadline)
        if time.monotonic() >= self._deadline:
            self._set_outage(self.outage or self._describe_outage())

    def _send(self, layer: str, index: int, batch: Batch, traceparent: str) -> list[_Call | None]:
        """Send micro-batch `index` to one replica of each slice. A call that failed is None."""
        self._round_robin += 1
        calls: list[_Call | None] = []
        for replicas in self._slices(layer):
            call = None
            if replicas:
                replica = replicas[self._round_robin % len(replicas)]
                try:
                    replica.channels[index].send(layer, batch, traceparent)
                    call = _Call(replica, replica.channels[index])
                except OSError as error:
                    self._handle_failure(replica, error)
            calls.append(call)
        return calls

    def _receive(self, calls: Sequence[_Call | None], output: torch.Tensor) -> bool:
        """Sum the slices' answers into `output`, in slice order, and say whether all arrived.

        Every answer is read even if another has failed, so that its channel can be used again.
        """
        answered = 0
        for index, call in enumerate(calls):
            if call is None or not call.replica.channels:
                continue
            part = torch.empty_like(output) if index else output
            try:
                call.channel.receive_into(part)
            except OSError as error:
                self._handle_failure(call.replica, error)
                continue
            if index:
                output += part
            answered += 1
        with self._usage_lock:
            self._usage.calls += answered
            self._usage.tokens += answered * output.shape[0]
        return answered == len(calls)

    def _handle_failure(self, replica: Replica, error: OSError) -> None:
        """Count the failure, disconnect the worker, and begin to dial it again."""
        cause, replica.problem = _describe(error)
        logger.warning("FFN worker %s %s: repeating the call", replica.entry.id, replica.problem)
        with self._usage_lock:
            self._usage.retries[cause] += 1
        self._spans.retry(replica.entry.id, cause)
        replica.disconnect()
        self._reindex()
        self._start_dialling(replica, after=_REDIAL_SECONDS)
        silence = self._config.timeout if cause == "timeout" else 0
        self._note_delay(since=time.monotonic() - silence)

    def _describe_outage(self) -> str:
        layer = self._layer
        problems = [
            f"{replica.entry.id} {replica.problem}"
            for replica in self._replicas
            if layer in replica.entry.shard.layers and not replica.channels
        ]
        why = "; ".join(problems) or "its shard has no replica"
        return f"no FFN worker has answered for {layer} in {self._config.deadline:g} s ({why})"

    def _set_outage(self, outage: str) -> None:
        if outage != self.outage:
            logger.warning("%s", outage or "The FFN workers answer again")
            self.outage = outage
            self.on_outage_change()

    # For any thread that holds the lock.

    def _reindex(self) -> None:
        """Rebuild `_by_layer`, and wake an exchange that is waiting for a worker."""
        self._by_layer = {}
        for replica in self._replicas:
            shard = replica.entry.shard
            for layer in shard.layers if replica.channels else ():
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
        while not replica.removed:
            with ExitStack() as opened:
                channels = []
                try:
                    for _ in range(self._config.micro_batches):
                        channels.append(self._dialer.dial(replica.entry))
                        opened.callback(channels[-1].close)
                except (OSError, SetupError) as error:
                    replica.problem = _describe(error)[1]
                else:
                    with self._changed:
                        if not replica.removed:
                            opened.pop_all()
                            replica.channels = channels
                            self._reindex()
                    return
            time.sleep(_REDIAL_SECONDS)


def _describe(error: Exception) -> tuple[str, str]:
    """A failure's `cause` label for metrics, and its description for people."""
    if isinstance(error, Refused):
        return "refused", f"refused: {error}"
    if isinstance(error, TimeoutError | BlockingIOError):
        return "timeout", "timed out"
    return "link", f"failed: {getattr(error, 'strerror', None) or error}"
