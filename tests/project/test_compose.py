"""The compose files, checked without a Docker engine: rendered, then run as plain processes."""

import os
import random
import re
import secrets
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from kvrelay.client import connect
from tests.cli.processes import answers, disaggregate, running
from tests.engines.models import tiny_model
from tests.project.tools import ROOT, program, render_compose, run, variables

OURS = ("control", "prefill", "decode")
GPU = "docker-compose.gpu.yml"
FFN = "docker-compose.ffn.yml"


@pytest.mark.parametrize("overrides", [(), (GPU,)])
def test_every_service_is_checked_and_published_only_on_localhost(overrides):
    services = render_compose(*overrides)["services"]
    assert services.keys() == {*OURS, "jaeger", "prometheus"}
    assert all(service["healthcheck"]["test"] for service in services.values())
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    for name in ("prefill", "decode"):
        assert services[name]["deploy"]["replicas"] == 2
        # One fixed port would keep a second replica from starting.
        assert all("-" in port["published"] for port in services[name].get("ports", ()))


def test_every_listener_has_its_credential():
    services = render_compose()["services"]
    for name in OURS:
        own = "ADMIN_TOKEN" if name == "control" else "API_KEY"
        env = services[name]["environment"]
        files = {env["KVRELAY_CLUSTER_TOKEN_FILE"], env[f"KVRELAY_{own}_FILE"]}
        assert files == {secret["target"] for secret in services[name]["secrets"]}


def test_the_gpu_override_swaps_the_build_and_the_cpu_settings():
    for name in ("prefill", "decode"):
        service = render_compose(GPU)["services"][name]
        assert service["build"]["args"] == {"FLAVOR": "gpu"}
        assert service["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
        assert "VLLM_TARGET_DEVICE" not in service["environment"]


@pytest.mark.parametrize("overrides", [(), (GPU,), (FFN,)])
def test_the_engines_get_the_hub_token_and_end_with_the_users_arguments(overrides):
    arguments = """--max-model-len 2048 --hf-overrides '{"a": "b c"}'"""
    plain = render_compose(*overrides)["services"]
    services = render_compose(*overrides, HF_TOKEN="hf_1", KVRELAY_VLLM_ARGS=arguments)["services"]
    for name in services.keys() & {"prefill", "decode", "ffn"}:
        assert services[name]["command"] == [*plain[name]["command"], *shlex.split(arguments)]
        assert variables(services[name]) == variables(plain[name]) | {"HF_TOKEN": "hf_1"}
        assert "HF_TOKEN" not in variables(plain[name])
    assert services["control"] == plain["control"]
    assert services["control"]["build"]["args"] == {"FLAVOR": "control"}


@pytest.mark.parametrize(
    ("share", "memory"),
    [
        ("", "--gpu-memory-utilization 0.2 --kv-cache-memory-bytes 2G"),
        ("0.15", "--gpu-memory-utilization 0.15"),
    ],
)
def test_gpu_engines_have_fixed_caches_unless_they_are_given_a_share(share, memory):
    services = render_compose(GPU, KVRELAY_MODEL="m", GPU_MEMORY_UTILIZATION=share)["services"]
    for name in ("prefill", "decode"):
        assert services[name]["command"] == f"kvrelay sidecar -- vllm serve m {memory}".split()


def test_the_engines_that_share_a_gpu_lock_one_file():
    services = render_compose(GPU)["services"]
    locks = set()
    for service in (services["prefill"], services["decode"]):
        lock = Path(service["environment"]["KVRELAY_START_LOCK"])
        [volume] = (v for v in service["volumes"] if Path(v["target"]) == lock.parent)
        locks.add((volume["source"], lock.name))
    assert len(locks) == 1


def test_prometheus_accepts_its_configuration():
    config = (ROOT / "deploy/prometheus/prometheus.yml").read_text()
    mounted = {secret["target"] for secret in render_compose()["services"]["prometheus"]["secrets"]}
    jobs = yaml.safe_load(config)["scrape_configs"]
    assert {
        job["authorization"]["credentials_file"] for job in jobs if "authorization" in job
    } == mounted
    check = (program("promtool"), "check", "config", "--syntax-only", "prometheus.yml")
    assert "SUCCESS" in run(*check, cwd=ROOT / "deploy/prometheus")


class Host:
    """Stands in for Docker: each service gets a loopback address, and each mount a path."""

    def __init__(self, compose, folder):
        self._compose = compose
        self._folder = folder
        network = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
        self.addresses = {name: f"{network}.{n}" for n, name in enumerate(compose["services"], 2)}

    def start(self, name):
        service = self._compose["services"][name]
        env = {key: self._translate(name, value) for key, value in variables(service).items()}
        env["KVRELAY_ID"] = name  # The default is the host's name, and a container has its own.
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        command = [self._translate(name, word) for word in service["command"]]
        return running(command, self._folder / f"{name}.log", env, cwd=self._folder)

    def is_healthy(self, name):
        kind, check, *words = self._compose["services"][name]["healthcheck"]["test"]
        assert kind == "CMD"
        command = [program(check), *(self._translate(name, word) for word in words)]
        return subprocess.run(command, capture_output=True).returncode == 0

    def _translate(self, name, text):
        service = self._compose["services"][name]
        for secret in service["secrets"]:
            text = text.replace(
                secret["target"], self._compose["secrets"][secret["source"]]["file"]
            )
        for volume in service["volumes"]:
            (self._folder / volume["source"]).mkdir(exist_ok=True)
            text = text.replace(volume["target"], str(self._folder / volume["source"]))
        hosts = self.addresses | dict.fromkeys(("0.0.0.0", "localhost"), self.addresses[name])
        return re.sub(r"[\w.]+(?=:\d+)", lambda host: hosts[host[0]], text)


@pytest.mark.engine
@pytest.mark.matrix
def test_the_services_own_commands_give_a_disaggregated_answer(tmp_path):
    tokens = {name: secrets.token_hex() for name in ("cluster_token", "admin_token", "api_key")}
    for name, token in tokens.items():
        (tmp_path / name).write_text(token)
    model = tiny_model()
    host = Host(render_compose(KVRELAY_MODEL=model, KVRELAY_SECRETS_DIR=str(tmp_path)), tmp_path)
    with ExitStack() as stack:
        # Bound and not listening: a collector that is down.
        stack.enter_context(socket.socket()).bind((host.addresses["jaeger"], 4317))
        control = stack.enter_context(host.start("control"))
        control.wait_for(lambda: host.is_healthy("control"))
        prefill, decode = (stack.enter_context(host.start(name)) for name in ("prefill", "decode"))
        assert not host.is_healthy("prefill")
        prefill.wait_for(lambda: host.is_healthy("prefill"))
        decode.wait_for(lambda: host.is_healthy("decode"))

        gateway, admin = f"{host.addresses['decode']}:8000", f"{host.addresses['control']}:7070"
        with connect(admin, token=tokens["admin_token"]) as client:
            control.wait_for(lambda: client.status().ready_instances == 2, 60)
        credentials = {name: tokens[name] for name in ("api_key", "admin_token")}
        disaggregate(gateway, admin, model, **credentials)
        assert not answers(f"http://{gateway}/v1/models")

        for service in (prefill, decode, control):
            assert service.stop(signal.SIGTERM) == 0
            assert not any(token in service.output for token in tokens.values())
