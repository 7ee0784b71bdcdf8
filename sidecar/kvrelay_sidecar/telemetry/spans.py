"""Spans that continue a caller's trace, and pass it on even when this sidecar records nothing."""

import random
from collections.abc import Mapping, MutableMapping

import msgspec
from opentelemetry.propagators.textmap import TextMapPropagator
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

W3C = TraceContextTextMapPropagator()
"""The format between kvrelay's parts, and the only one that vLLM reads."""
_NO_SPAN = f"-{0:016x}-00"


class Trace(msgspec.Struct, frozen=True):
    """A span, and the header that makes other spans its children."""

    span: Span
    traceparent: str
    """With tracing off and no caller's span, it only gives logs and records a trace id. Its span id
    is then zero, which no tracer takes for a parent."""

    @property
    def trace_id(self) -> str:
        return self.traceparent.split("-")[1]

    def pass_on(self, headers: MutableMapping[str, str]) -> None:
        if self.traceparent.endswith(_NO_SPAN):
            headers.pop("traceparent", None)
        else:
            headers["traceparent"] = self.traceparent

    def fail(self, error_type: str) -> None:
        """Mark the span as failed. Pass a fixed word: an engine's message can quote the prompt."""
        self.span.set_attribute("error.type", error_type)
        self.span.set_status(StatusCode.ERROR, error_type)


def is_off(tracer: Tracer) -> bool:
    return type(tracer) is NoOpTracer


def start_trace(
    tracer: Tracer,
    name: str,
    kind: SpanKind,
    headers: Mapping[str, str],
    propagator: TextMapPropagator = W3C,
) -> Trace:
    """Start a span, as a child of the one in `headers` if there is one. The caller ends it."""
    parent = propagator.extract(headers)
    span = INVALID_SPAN if is_off(tracer) else tracer.start_span(name, parent, kind)
    for ids in (span.get_span_context(), get_current_span(parent).get_span_context()):
        if ids.is_valid:
            return Trace(span, f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}")
    return Trace(span, f"00-{random.getrandbits(128):032x}{_NO_SPAN}")
