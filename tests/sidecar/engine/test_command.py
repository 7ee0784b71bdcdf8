"""What the sidecar makes of the engine's command."""

import sys
from pathlib import Path

import pytest

from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_core.errors import SetupError
from kvrelay_sidecar.engine import command


def plan(*words):
    return command.plan_launch(words, Path("engine.sock"), ConnectorConfig())


@pytest.mark.parametrize("flag", ["--port", "--host=::", "--uds"])
def test_the_sidecars_own_flags_are_refused(flag):
    with pytest.raises(SetupError, match="itself"):
        plan("vllm", "serve", "m", flag, "1")


def test_a_build_without_a_working_script_runs_as_a_module(monkeypatch):
    monkeypatch.setattr(command.importlib.util, "find_spec", lambda _: True)
    monkeypatch.setattr(command, "_has_distribution", lambda _: False)
    argv = plan("vllm", "serve", "m", "--dtype", "float32").argv
    assert argv[:2] == [sys.executable, "-m"]
    assert argv[3:9] == ["--model", "m", "--dtype", "float32", "--uds", "engine.sock"]


@pytest.mark.parametrize(
    ("words", "ranks"),
    [
        ("srun -p gpu --config x /bin/vllm serve m -tp 2", 2),
        ("python -m vllm.entrypoints.launchers.api_server.entry -pp 3", 3),
        ("start.sh -p 2 --config x", None),
    ],
)
def test_only_vllms_own_arguments_give_its_size(words, ranks):
    found = command.parallelism(words.split())
    assert (found and found.ranks) == ranks


def test_a_missing_vllm_is_named(monkeypatch):
    monkeypatch.setattr(command.importlib.util, "find_spec", lambda _: None)
    monkeypatch.setattr(command.shutil, "which", lambda *_, **__: None)
    with pytest.raises(SetupError, match="vLLM is not installed"):
        plan("vllm", "serve", "m")


def test_the_engine_traces_to_the_same_collector_unless_it_has_its_own(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4318")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
    launch = plan(sys.executable)
    assert launch.argv[-2:] == ["--otlp-traces-endpoint", "http://127.0.0.1:4318/v1/traces"]
    assert launch.env["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] == "http/protobuf"
    assert "--otlp-traces-endpoint" not in plan(sys.executable, "--otlp-traces-endpoint=x").argv
