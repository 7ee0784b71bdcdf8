"""Spans, made after the fact from finished records, so that the logic knows nothing of tracing."""

import time
from collections.abc import Callable

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import Refusal, RefusalReason
from kvrelay_controlplane.base.effects import Effect, RequestAnswered, TransferFinished
from kvrelay_controlplane.shell.telemetry.logs import explain
from kvrelay_core.names import word

Attributes = dict[str, AttributeValue]


class Spans:
    """Records a span for each pairing, and a tree of spans for each finished transfer."""

    def __init__(self, tracer: Tracer, with_layers: Callable[[], bool]) -> None:
        self._tracer = tracer
        self._with_layers = with_layers

    def observe(self, effect: Effect) -> None:
        match effect:
            case RequestAnswered():
                self._pair(effect)
            case TransferFinished(transfer, traceparent):
                _TransferSpans(self._tracer, transfer, self._with_layers()).record(traceparent)

    def _pair(self, answered: RequestAnswered) -> None:
        answer, end = answered.answer, time.time_ns()
        span = self._tracer.start_span(
            "kvrelay.pair",
            _remote(answered.traceparent),
            attributes={"gen_ai.request.model": answered.model},
            start_time=end - round(answered.waited * 1e9),
        )
        if isinstance(answer, Refusal):
            span.set_attribute("error.type", word(RefusalReason.DESCRIPTOR, answer.reason))
            span.set_status(StatusCode.ERROR, answer.detail)
        else:
            span.set_attribute("kvrelay.decode", answer.decode)
            span.set_attribute("kvrelay.mode", "local" if answer.local_reason else "disaggregated")
            if answer.local_reason:
                span.set_attribute("kvrelay.local_reason", answer.local_reason)
            else:
                span.set_attribute("kvrelay.prefill", answer.prefill.prefill)
                span.set_attribute("kvrelay.transfer_id", answer.prefill.transfer_id)
        span.end(end)


class _TransferSpans:
    """Builds one transfer's tree of spans. Times are milliseconds from the transfer's start."""

    def __init__(self, tracer: Tracer, transfer: admin.Transfer, with_layers: bool) -> None:
        self._tracer = tracer
        self._transfer = transfer
        self._with_layers = with_layers
        self._origin_ns = transfer.start_time.ToNanoseconds()

    def record(self, traceparent: str) -> None:
        transfer = self._transfer
        attributes: Attributes = {
            "gen_ai.request.model": transfer.model,
            "gen_ai.usage.input_tokens": transfer.prompt_tokens,
            "kvrelay.transfer_id": transfer.id,
            "kvrelay.state": word(types.TransferState.DESCRIPTOR, transfer.state),
            "kvrelay.tokens_cached": transfer.tokens_cached,
            "kvrelay.tokens_pulled": transfer.tokens_pulled,
            "kvrelay.tokens_recomputed": transfer.tokens_recomputed,
            "kvrelay.bytes_pulled": transfer.bytes_pulled,
            "kvrelay.exposed_ms": transfer.exposed_ms,
        }
        if transfer.cached_only:
            attributes["kvrelay.cached_only"] = True
        if transfer.HasField("stripe"):
            attributes["kvrelay.stripe"] = transfer.stripe.index
        if wasted := transfer.prefill_tokens.wasted + transfer.decode_tokens.wasted:
            attributes["kvrelay.tokens_wasted"] = wasted
        parent, end = _remote(traceparent), transfer.duration_ms
        root = self._span("kvrelay.transfer", parent, 0, end, attributes, transfer.failure)
        if root is None:
            return
        for stripe in transfer.stripes:
            attributes = {
                "kvrelay.prefill": stripe.instance,
                "kvrelay.start_token": stripe.start_token,
                "kvrelay.end_token": stripe.end_token,
            }
            start = stripe.compute_start_ms
            self._span("kvrelay.stripe", root, start, stripe.compute_end_ms, attributes)
        ends = [attempt.start_ms for attempt in transfer.attempts[1:]] + [end]
        for attempt, attempt_end in zip(transfer.attempts, ends, strict=True):
            self._attempt(attempt, root, attempt_end)

    def _attempt(self, attempt: admin.Attempt, parent: Context, end: float) -> None:
        attributes: Attributes = {
            "kvrelay.attempt": attempt.number,
            "kvrelay.prefill": attempt.prefill,
            "kvrelay.decode": attempt.decode,
            "kvrelay.choice": attempt.choice,
        }
        start, failure = attempt.start_ms, attempt.failure
        if span := self._span("kvrelay.attempt", parent, start, end, attributes, failure):
            for chunk in attempt.chunks:
                tokens: Attributes = {
                    "kvrelay.start_token": chunk.start_token,
                    "kvrelay.end_token": chunk.end_token,
                }
                computed = [chunk.compute_start_ms, *chunk.layer_computed_ms]
                pulled = [chunk.pull_start_ms, *chunk.layer_pulled_ms]
                self._chunk("kvrelay.prefill", span, computed, tokens)
                self._chunk("kvrelay.pull", span, pulled, tokens)

    def _chunk(self, name: str, parent: Context, marks: list[float], tokens: Attributes) -> None:
        """`marks` holds the start, and then the end of each layer."""
        span = self._span(name, parent, marks[0], max(marks), tokens)
        if span and self._with_layers:
            for layer, end in enumerate(marks[1:]):
                self._span("kvrelay.layer", span, marks[layer], end, {"kvrelay.layer": layer})

    def _span(
        self,
        name: str,
        parent: Context,
        start: float,
        end: float,
        attributes: Attributes,
        failure: types.Failure | None = None,
    ) -> Context | None:
        """Record a span. Returns its children's parent, unless the trace is not sampled."""
        span = self._tracer.start_span(
            name, parent, attributes=attributes, start_time=self._nanoseconds(start)
        )
        if not span.is_recording():
            return None
        if failure and failure.reason:
            span.set_attribute("error.type", word(types.FailureReason.DESCRIPTOR, failure.reason))
            span.set_status(StatusCode.ERROR, explain(failure))
        span.end(self._nanoseconds(max(start, end)))
        return trace.set_span_in_context(span)

    def _nanoseconds(self, milliseconds: float) -> int:
        return self._origin_ns + round(milliseconds * 1e6)


def _remote(traceparent: str) -> Context:
    return TraceContextTextMapPropagator().extract({"traceparent": traceparent}, Context())
