"""Spans that continue a caller's trace, and pass it on even when this sidecar records nothing."""

import random
from collections.abc import Mapping

import msgspec
from opentelemetry.trace import (
    INVALID_SPAN,
    NoOpTracer,
    Span,
    SpanKind,
    StatusCode,
    Tracer,
    get_current_span,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_PROPAGATOR = TraceContextTextMapPropagator()


class Trace(msgspec.Struct, frozen=True):
    """A span, and the header that makes other spans its children."""

    span: Span
    traceparent: str
    """Always valid, even with tracing off, so that every request has a trace id."""

    @property
    def trace_id(self) -> str:
        return self.traceparent.split("-")[1]

    def fail(self, error_type: str) -> None:
        """Mark the span as failed. Pass a fixed word: an engine's message can quote the prompt."""
        self.span.set_attribute("error.type", error_type)
        self.span.set_status(StatusCode.ERROR, error_type)


def is_off(tracer: Tracer) -> bool:
    return type(tracer) is NoOpTracer


def start_trace(tracer: Tracer, name: str, kind: SpanKind, headers: Mapping[str, str]) -> Trace:
    """Start a span, as a child of the one in `headers` if there is one. The caller ends it."""
    span: Span = INVALID_SPAN
    if "traceparent" in headers or not is_off(tracer):
        parent = _PROPAGATOR.extract(headers)
        span = tracer.start_span(name, parent, kind)
        for ids in (span.get_span_context(), get_current_span(parent).get_span_context()):
            if ids.is_valid:
                return Trace(span, _traceparent(ids.trace_id, ids.span_id, ids.trace_flags))
    return Trace(span, _traceparent(random.getrandbits(128), random.getrandbits(64), flags=1))


def _traceparent(trace_id: int, span_id: int, flags: int) -> str:
    return f"00-{trace_id:032x}-{span_id:016x}-{flags:02x}"
