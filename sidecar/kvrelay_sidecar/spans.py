"""Spans that continue a caller's trace, and hand it on even when nothing is recorded."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_PROPAGATOR = TraceContextTextMapPropagator()


@dataclass(frozen=True, slots=True)
class Trace:
    span: Span
    traceparent: str
    """What to send to those who work under this span."""

    @property
    def trace_id(self) -> str:
        return self.traceparent.split("-")[1]

    def fail(self, error_type: str) -> None:
        """Mark the span. Engines' messages can quote the prompt, so it takes only a word."""
        self.span.set_attribute("error.type", error_type)
        self.span.set_status(StatusCode.ERROR, error_type)


@contextmanager
def traced(
    tracer: Tracer, name: str, kind: SpanKind, headers: Mapping[str, str]
) -> Iterator[Trace]:
    parent = _PROPAGATOR.extract(headers)
    span = tracer.start_span(name, parent, kind)
    context = span.get_span_context()
    if not context.is_valid:
        context = get_current_span(parent).get_span_context()
    if context.is_valid:
        traceparent = f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"
    else:
        traceparent = f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-01"
    try:
        yield Trace(span, traceparent)
    finally:
        span.end()
