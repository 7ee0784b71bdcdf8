import contextvars
import json
import logging

import pytest

from kvrelay_core import telemetry
from kvrelay_core.errors import SetupError
from kvrelay_core.telemetry import LogFormat


@pytest.fixture
def logged(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)

    def log(log_format, message):
        telemetry.set_up_logging(log_format)
        telemetry.bind_log_ids(trace_id="abc")
        logging.root.warning("%s", message, extra={"transfer_id": "t-1"})
        return capsys.readouterr().err

    return lambda *arguments: contextvars.copy_context().run(log, *arguments)


def test_a_text_record_is_one_line_with_its_ids(logged):
    line = logged(LogFormat.TEXT, "a\nb\x1b[2J")
    assert line.endswith(r"WARNING a\nb\x1b[2J trace_id=abc transfer_id=t-1" + "\n")


def test_a_json_record_has_its_ids_as_fields(logged):
    record = json.loads(logged(LogFormat.JSON, "a\nb"))
    assert (record["message"], record["trace_id"], record["transfer_id"]) == ("a\nb", "abc", "t-1")


@pytest.mark.parametrize(
    ("env", "endpoint"),
    [
        ({}, "general"),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "traces"}, "traces"),
        ({"OTEL_SDK_DISABLED": "TRUE"}, ""),
        ({"OTEL_TRACES_EXPORTER": "none"}, ""),
    ],
)
def test_the_standard_variables_choose_the_collector(monkeypatch, env, endpoint):
    for name, value in {"OTEL_EXPORTER_OTLP_ENDPOINT": "general", **env}.items():
        monkeypatch.setenv(name, value)
    assert telemetry.otlp_traces_endpoint() == endpoint


def test_with_no_collector_spans_record_nothing(monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    with telemetry.tracing("service", "instance") as tracer:
        assert not tracer.start_span("span").is_recording()


def test_an_unknown_protocol_is_named(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:0")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(SetupError, match="http/json"), telemetry.tracing("service", "instance"):
        pass
