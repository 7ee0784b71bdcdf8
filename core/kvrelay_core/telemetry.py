"""Set-up of logs and traces, the same in every kvrelay process."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from enum import StrEnum
from threading import Thread

from opentelemetry import trace
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from kvrelay_core.errors import SetupError

_LOG_IDS = ("trace_id", "transfer_id")
_bound_ids: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("log_ids", default=())


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def bind_log_ids(**ids: str) -> None:
    """Put `trace_id` or `transfer_id` on every later log line of this task and its children.

    To put them on a single line, pass them in logging's own `extra`.
    """
    _bound_ids.set((*_bound_ids.get(), *ids.items()))


class _Formatter(logging.Formatter):
    """Writes each message on one line, whatever characters a client or a peer has put in it."""

    def __init__(self, log_format: LogFormat) -> None:
        super().__init__()
        self._format = log_format

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        known = dict(_bound_ids.get()) | vars(record)
        ids = {name: known[name] for name in _LOG_IDS if known.get(name)}
        message = record.getMessage()
        traceback = self.formatException(record.exc_info) if record.exc_info else ""
        if self._format is LogFormat.JSON:
            line = {"time": time, "level": record.levelname.lower(), "logger": record.name}
            line |= {"message": message, **ids} | ({"traceback": traceback} if traceback else {})
            return json.dumps(line)
        text = " ".join([message, *(f"{name}={value}" for name, value in ids.items())])
        if not text.isprintable():
            text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
        return f"{time} {record.levelname:<7} {text}\n{traceback}".rstrip()


def set_up_logging(log_format: LogFormat) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)


def otlp_traces_endpoint() -> str:
    """The collector that the standard `OTEL_*` variables name, or "" if tracing is off."""
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if disabled or os.environ.get("OTEL_TRACES_EXPORTER", "").lower() == "none":
        return ""
    return _otlp_setting("ENDPOINT")


def otlp_traces_protocol() -> str:
    return _otlp_setting("PROTOCOL") or "grpc"


@contextmanager
def tracing(service: str, instance: str) -> Iterator[trace.Tracer]:
    """A tracer that exports in the background, or costs nothing if no collector is named."""
    if not otlp_traces_endpoint():
        yield trace.NoOpTracer()
        return
    ours = Resource.create({"service.name": service, "service.instance.id": instance})
    provider = TracerProvider(
        resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
    )
    provider.add_span_processor(BatchSpanProcessor(_exporter()))
    try:
        yield provider.get_tracer("kvrelay")
    finally:
        # The last flush retries a dead collector for many seconds. Exit does not wait for that.
        flush = Thread(target=provider.shutdown, daemon=True)
        flush.start()
        flush.join(timeout=2)


def clients_propagator() -> TextMapPropagator:
    """Reads the formats of trace context that OTEL_PROPAGATORS names."""
    try:
        from opentelemetry.propagate import get_global_textmap  # Importing it reads the variable.
    except ValueError as error:
        raise SetupError(f"OTEL_PROPAGATORS: {error}") from error
    return get_global_textmap()


def _otlp_setting(name: str) -> str:
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general


def _exporter() -> SpanExporter:
    match otlp_traces_protocol():
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            return over_grpc.OTLPSpanExporter()
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            return over_http.OTLPSpanExporter()
        case other:
            raise SetupError(f"the OTLP protocol must be grpc or http/protobuf, not {other!r}")
