"""Takes calls from attention engines, on a thread per connection.

Every field of a call is validated, because vLLM's kernels index memory with whatever expert ids
they are given.
"""

import logging
import socket
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

import torch
from opentelemetry.trace import Tracer

from kvrelay.v1.experts_pb2 import (
    CallerFrame,
    ExpertCall,
    ExpertHello,
    ExpertResult,
    ExpertWelcome,
    ExpertWorking,
    WorkerFrame,
)
from kvrelay_connector.transport.acceptor import Acceptor, greeting
from kvrelay_connector.transport.connection import Connection, ProtocolError
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.timing import seconds
from kvrelay_experts import wire
from kvrelay_experts.spans import call_span
from kvrelay_experts.wire import Batch, LayerShape, memory
from kvrelay_experts.worker.executor import Refusal, ServedShard, ShardExecutor
from kvrelay_experts.worker.metrics import Metrics

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096
MAX_CALL_SECONDS = 120.0
"""Keep-alives stop after this long, so that the callers of a hung kernel move to a replica."""


class CallServer:
    """Admits the ranks that expect this worker's model and shard, and answers their calls."""

    def __init__(
        self,
        listener: socket.socket,
        executor: ShardExecutor,
        fingerprint: Mapping[str, str],
        credentials: ClusterCredentials,
        metrics: Metrics,
        tracer: Tracer,
    ) -> None:
        self._executor = executor
        self._fingerprint = fingerprint
        self._token = credentials.token
        self._metrics = metrics
        self._tracer = tracer
        self._acceptor = Acceptor(listener, credentials.tls, MAX_CONNECTIONS, self._serve, log)
        metrics.connections.set_function(lambda: self.connections)

    @property
    def connections(self) -> int:
        return self._acceptor.connections

    def close(self) -> None:
        self._acceptor.close()

    def _serve(self, connection: Connection) -> None:
        """Serve one connection. If it breaks, the caller repeats its call on a replica."""
        try:
            with greeting(connection):
                hello = connection.receive(CallerFrame, wire.MAX_FRAME_BYTES).hello
            served = self._admit(hello)
            connection.send(WorkerFrame(welcome=ExpertWelcome()))
            silence_timeout = min(max(seconds(hello.silence_timeout), 0.1), 60)
            while True:
                self._answer(connection, served, silence_timeout)
        except (Refusal, ProtocolError) as error:
            log.warning("refused a caller: %s", error)
            self._metrics.refusals.inc()
            connection.send(WorkerFrame(refusal=str(error)))

    def _admit(self, hello: ExpertHello) -> ServedShard:
        if (version := hello.protocol_version) != wire.FFN_PROTOCOL_VERSION:
            raise Refusal(
                f"expected a hello of protocol {wire.FFN_PROTOCOL_VERSION}, not {version}"
            )
        if not self._token.admits(hello.cluster_token):
            raise Refusal("the cluster token is missing or wrong")
        for name in sorted({*self._fingerprint, *hello.fingerprint}):
            ours, theirs = self._fingerprint.get(name), hello.fingerprint.get(name)
            if ours != theirs:
                raise Refusal(f"this worker's {name} is {ours}, and the caller's is {theirs}")
        served = self._executor.served
        if served is None or served.shard != hello.shard:
            raise Refusal(f"this worker does not hold shard {hello.shard.index}")
        return served

    def _answer(self, connection: Connection, served: ServedShard, silence_timeout: float) -> None:
        call = connection.receive(CallerFrame, wire.MAX_FRAME_BYTES).call
        shape = _check_shape(call, served.shapes)
        with call_span(self._tracer, call.traceparent, call.tokens):
            batch = Batch.empty(call.tokens, shape)
            hidden, weights, ids = batch.segments()
            connection.receive_into([hidden, weights, ids])
            _check_ids(ids.cast("i"), shape)
            output = self._executor.compute_if_quick(served, call.layer, batch)
            if output is None:
                answer = self._executor.submit(served, call.layer, batch)
                output = _await_answer(answer, connection, silence_timeout)
            connection.send(WorkerFrame(result=ExpertResult(size=output.nbytes)), [memory(output)])


def _check_shape(call: ExpertCall, shapes: Mapping[str, LayerShape]) -> LayerShape:
    shape = shapes.get(call.layer)
    if shape is None:
        raise Refusal(f"this worker has no layer {call.layer[:200]!r}")
    if not 1 <= call.tokens <= wire.MAX_CALL_TOKENS:
        raise Refusal(f"a call has 1 to {wire.MAX_CALL_TOKENS} tokens, not {call.tokens}")
    if call.hidden_size != shape.hidden_size:
        raise Refusal(f"the hidden size is {shape.hidden_size}, not {call.hidden_size}")
    if call.top_k != shape.top_k:
        raise Refusal(f"each token has {shape.top_k} experts, not {call.top_k}")
    return shape


def _check_ids(ids: Sequence[int], shape: LayerShape) -> None:
    for extreme in (min(ids), max(ids)):
        if not 0 <= extreme < shape.experts:
            raise Refusal(f"the experts are 0 to {shape.experts - 1}, and {extreme} is chosen")


def _await_answer(
    answer: Future[torch.Tensor], connection: Connection, silence_timeout: float
) -> torch.Tensor:
    """Wait for a queued call, and send keep-alives well within the caller's silence timeout."""
    deadline = time.monotonic() + MAX_CALL_SECONDS
    while True:
        try:
            return answer.result(silence_timeout / 4)
        except TimeoutError:
            if time.monotonic() > deadline:
                raise Refusal(f"the call was not done in {MAX_CALL_SECONDS:g} s") from None
            connection.send(WorkerFrame(working=ExpertWorking()))
