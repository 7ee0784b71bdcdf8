"""Spans for calls to FFN workers.

A step serves many requests, so these spans start traces of their own.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from opentelemetry.trace import SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_PROPAGATOR = TraceContextTextMapPropagator()
_SAMPLE_SECONDS = 1.0


class ExchangeSpans:
    """Traces one of a rank's exchanges each second, out of hundreds, and every retry.

    An exchange is all the calls to FFN workers for one layer in one step.
    """

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._next_sample = 0.0

    def exchange(self, layer: str, ranges: Sequence[range]) -> AbstractContextManager[str]:
        """A context that yields the `traceparent` for the calls, or "" if they are not sampled."""
        if (now := time.monotonic()) < self._next_sample:
            return nullcontext("")
        self._next_sample = now + _SAMPLE_SECONDS
        return self._traced(layer, ranges)

    def retry(self, worker: str, cause: str) -> None:
        attributes = {"kvrelay.instance": worker, "kvrelay.reason": cause}
        with self._tracer.start_as_current_span("experts.retry", attributes=attributes) as span:
            span.set_status(StatusCode.ERROR, cause)

    @contextmanager
    def _traced(self, layer: str, ranges: Sequence[range]) -> Iterator[str]:
        attributes: dict[str, str | int] = {
            "kvrelay.layer": layer,
            "kvrelay.tokens": sum(map(len, ranges)),
            "kvrelay.micro_batches": len(ranges),
        }
        with self._tracer.start_as_current_span(
            "experts.exchange", kind=SpanKind.CLIENT, attributes=attributes
        ):
            carrier: dict[str, str] = {}
            _PROPAGATOR.inject(carrier)
            yield carrier.get("traceparent", "")


def call_span(tracer: Tracer, traceparent: str, tokens: int) -> AbstractContextManager[object]:
    """The worker's span for a call, if the caller sent a `traceparent`."""
    if not traceparent:
        return nullcontext()
    parent = _PROPAGATOR.extract({"traceparent": traceparent})
    return tracer.start_as_current_span(
        "ffn.call", parent, SpanKind.SERVER, {"kvrelay.tokens": tokens}
    )
