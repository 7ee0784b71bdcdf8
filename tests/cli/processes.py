"""Running `kvrelay` as users do, and checking what it leaves behind."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import psutil

from kvrelay.client import connect
from kvrelay.v1.types_pb2 import TRANSFER_STATE_COMPLETED
from kvrelay_cli.up.plan import Addresses
from tests.engines.processes import free_port, is_alive

KVRELAY = (sys.executable, "-m", "kvrelay_cli")

_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not true after {seconds} s: {condition}"
        time.sleep(0.1)
    return result


def answers(url):
    try:
        _http.open(url, timeout=10).close()
    except OSError:
        return False
    return True


class Running:
    """A process, its output, and every descendant that it has been seen to have."""

    def __init__(self, command, log, env, cwd):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command, env=os.environ | env, cwd=cwd, stdout=file, stderr=file
            )
        self._family = {psutil.Process(self.process.pid)}

    @property
    def output(self):
        return self._log.read_text()

    def family(self):
        """Those of them that are alive."""
        for process in list(self._family):
            with suppress(psutil.NoSuchProcess):
                self._family.update(process.children(recursive=True))
        return [process for process in self._family if is_alive(process)]

    def wait_for(self, condition, seconds=300):
        def holds():
            assert self.process.poll() is None, self.output
            return condition()

        return wait_for(holds, seconds)

    def wait_until_all_are_gone(self):
        wait_for(lambda: not self.family(), 120)
        return self.process.wait()

    def stop(self, signum=signal.SIGINT):
        self.family()
        self.process.send_signal(signum)
        return self.wait_until_all_are_gone()


@contextmanager
def running(command, log, env=None, cwd=None):
    started = Running(command, log, env or {}, cwd)
    try:
        yield started
    finally:
        for process in started.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        started.process.wait()


def fake_gpus(folder, count):
    """A PATH whose nvidia-smi lists this many GPUs. With none it fails, as the real one does."""
    script = folder / "bin/nvidia-smi"
    script.parent.mkdir(exist_ok=True)
    listing = "".join(f"echo {index}\n" for index in range(count))
    script.write_text("#!/bin/sh\n" + (listing or "echo No devices were found; exit 6\n"))
    script.chmod(0o755)
    return f"{script.parent}{os.pathsep}{os.environ['PATH']}"


def free_addresses():
    """Not port 0: the page's is the one after the control plane's, which must stay free too."""
    first = free_port(3)
    return Addresses.claim(first, first + 1)


@contextmanager
def up(folder, *arguments, env=None, kvrelay=KVRELAY):
    """`kvrelay up` on free ports, run from `folder`."""
    addresses = free_addresses()
    ports = (f"--port={addresses.clients.port}", f"--control-port={addresses.control.port}")
    command = (*kvrelay, "up", *ports, f"--state-dir={folder / 'state'}", *arguments)
    with running(command, folder / "up.log", env, cwd=folder) as started:
        yield started, addresses


def disaggregate(gateway, control, model, *, api_key="", admin_token=""):
    """Send a long prompt, and return its transfer once that has pulled all of it."""
    body = {"model": model, "prompt": list(range(100, 1300)), "max_tokens": 4, "ignore_eos": True}
    headers = {"Content-Type": "application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    url = f"http://{gateway}/v1/completions"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with _http.open(request, timeout=120) as response:
        assert json.load(response)["usage"]["completion_tokens"] == 4
        assert response.headers["x-kvrelay-mode"] == "disaggregated"
        transfer_id = response.headers["x-kvrelay-transfer-id"]
    with connect(str(control), token=admin_token) as client:
        wait_for(lambda: client.transfer(transfer_id).state == TRANSFER_STATE_COMPLETED)
        transfer = client.transfer(transfer_id)
    assert transfer.tokens_pulled == len(body["prompt"])
    return transfer
