"""Runs the commands of docs/switching.md in their order. Only the model and the ports are ours."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import pytest

from tests.engines.answers import ask, assert_equal, greedy, token_ids
from tests.engines.checks import TRANSFERRED
from tests.engines.fleet import START_SECONDS, http, metrics
from tests.engines.models import ENGINE_ENV, tiny_args, tiny_model
from tests.engines.processes import Process, eventually, free_port
from tests.project.tools import ROOT

pytestmark = [pytest.mark.engine, pytest.mark.matrix, pytest.mark.timeout(1200)]


class Shell(Process):
    launcher = ("sh", "-c")


def test_the_page_takes_two_replicas_to_kvrelay_and_back(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/switching.md").read_text(), re.DOTALL)
    plain, tokens, control, sidecar, operate = (block.strip() for block in blocks)
    ports, address = [free_port(), free_port()], f"127.0.0.1:{free_port(2)}"
    words = [str(word) for word in tiny_args() if word != "--enforce-eager"]
    settings = {flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)}
    (tmp_path / "vllm.yaml").write_text(json.dumps(settings | {"enforce-eager": True}))
    env = ENGINE_ENV | {"KVRELAY_CONTROL": address, "XDG_STATE_HOME": str(tmp_path)}
    env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def run(script):
        done = subprocess.run(
            ["sh", "-ec", script], env=os.environ | env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(line, port=0):
        line = line.replace("MODEL", tiny_model()).replace("127.0.0.1:7070", address)
        line = line.replace("--port 8000", f"--host 127.0.0.1 --port {port}")
        log = tmp_path / f"{len(list(tmp_path.iterdir()))}.log"
        return stack.enter_context(closing(Shell([f"cd {tmp_path} && exec {line}"], log, env)))

    def answer(process, port):
        def is_healthy():
            process.check_running()
            try:
                assert client.get("/health").is_success
            except httpx.TransportError as error:
                raise AssertionError from error

        with http(f"http://127.0.0.1:{port}") as client:
            eventually(is_healthy, START_SECONDS, interval=0.5)
            return ask(client, greedy(token_ids(600, "switching")))

    def transferred():
        return sum(metrics(http(f"http://127.0.0.1:{port}"))[TRANSFERRED] for port in ports)

    with ExitStack() as stack:
        expected = answer(replica := start(plain, ports[0]), ports[0])
        env |= dict(re.findall(r"^(KVRELAY_\w+_TOKEN)=(.*)", run(f"{tokens}; env"), re.MULTILINE))
        start(control)
        replica.signal(signal.SIGTERM)
        sidecars = [start(sidecar, port) for port in ports]
        for process, port in zip(sidecars, ports, strict=True):
            assert_equal(answer(process, port), expected)

        def both_are_ready():
            assert len(json.loads(run("kvrelay instances list --state ready --json"))) == 2

        eventually(both_are_ready, START_SECONDS, interval=1)
        before = transferred()
        assert {"sound", "answered"} <= set(run(operate).split()) and transferred() > before

        assert sidecars[0].signal(signal.SIGTERM) == 0
        assert_equal(answer(sidecars[1], ports[1]), expected)
        assert_equal(answer(start(plain, ports[0]), ports[0]), expected)
