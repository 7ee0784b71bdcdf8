"""What the sidecar makes of the engine's command."""

import json
import sys
from pathlib import Path

import pytest

from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_core.errors import SetupError
from kvrelay_sidecar.engine import command
from kvrelay_sidecar.engine.flags import REFUSED, ServerFlags


def plan(*words):
    return command.plan_launch(words, Path("engine.sock"), ConnectorConfig())


def both_ways(folder, flag, *values):
    """A command that has the flag, and one whose --config has it."""
    value = [*values] if len(values) > 1 else next(iter(values), True)
    (folder / "vllm.yaml").write_text(json.dumps({flag[2:].replace("-", "_"): value}))
    serve = ["vllm", "serve", "m"]
    return [*serve, flag, *values], [*serve, "--config", str(folder / "vllm.yaml")]


@pytest.mark.parametrize("flag", REFUSED)
def test_a_flag_that_could_have_no_effect_is_refused_by_name(flag, tmp_path):
    for words in both_ways(tmp_path, flag):
        with pytest.raises(SetupError, match=f"remove the engine's {flag}: "):
            plan(*words)


@pytest.mark.parametrize(
    ("flag", "values", "read"),
    [
        ("--api-key", ["a"], ["a"]),
        ("--api-key", ["a", "b"], ["a", "b"]),
        ("--port", ["81"], 81),
        ("--root-path", ["/llm"], "/llm"),
        ("--ssl-certfile", ["c.pem"], Path("c.pem")),
        ("--reasoning-parser", ["qwen3"], "qwen3"),
        ("--enable-lora", [], True),
    ],
)
def test_a_flag_counts_the_same_in_the_config_file(flag, values, read, tmp_path):
    for words in both_ways(tmp_path, flag, *values):
        assert getattr(ServerFlags.of(words), flag[2:].replace("-", "_")) == read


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
