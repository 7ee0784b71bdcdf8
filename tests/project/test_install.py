"""kvrelay as users install it: from a wheel or a git URL, away from the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.cli.processes import answers, disaggregate, free_addresses, running, up
from tests.engines.models import tiny_model
from tests.project.tools import ROOT, run

PACKAGES = (
    "kvrelay kvrelay_core kvrelay_controlplane kvrelay_sidecar kvrelay_connector kvrelay_experts "
    "kvrelay_cli"
)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "Everything")):
        run("git", *identity, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sources(repository, tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, repository)
    return {"wheel": next(dist.glob("*.whl")), "git": f"git+{repository.as_uri()}"}


@pytest.fixture(scope="module")
def without_vllm(tmp_path_factory):
    home = tmp_path_factory.mktemp("without-vllm")
    venv.create(home, symlinks=True)
    return home


def pip(home, *arguments):
    run(sys.executable, "-m", "pip", "--python", home / "bin/python", *arguments)


def origins(home, names):
    script = (
        "import importlib.util, sys\n"
        "for name in sys.argv[1:]: print(getattr(importlib.util.find_spec(name), 'origin', None))"
    )
    return run(home / "bin/python", "-c", script, *names.split(), cwd=home).splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.matrix)])
def test_without_vllm_the_control_plane_and_admin_commands_work(
    sources, source, without_vllm, tmp_path
):
    pins = ROOT / "requirements/runtime.txt"
    pip(without_vllm, "uninstall", "--yes", "kvrelay")
    pip(without_vllm, "install", "--no-compile", "--constraint", pins, sources[source])
    assert origins(without_vllm, "vllm torch") == ["None", "None"]
    kvrelay = without_vllm / "bin/kvrelay"
    addresses = free_addresses()
    listen = (f"--listen={addresses.control}", f"--http={addresses.page}")
    command = (kvrelay, "control", *listen, f"--store=sqlite:///{tmp_path / 'control.db'}")

    def admin(*arguments):
        flags = ("--json", f"--control={addresses.control}")
        return json.loads(run(kvrelay, *arguments, *flags, cwd=tmp_path))

    with running(command, tmp_path / "control.log", cwd=tmp_path) as control:
        control.wait_for(lambda: answers(f"http://{addresses.page}/"))
        assert run(kvrelay, "--version") == f"kvrelay {admin('status')['version']}\n"
        assert admin("instances", "list") == admin("transfers", "list") == []
        assert admin("policy", "set", "overlap=chunk")["overlap"] == "chunk"
        assert control.stop() == 0

    refusal = subprocess.run(
        (kvrelay, "up", "--port=0", "--control-port=0"), capture_output=True, text=True
    )
    assert refusal.returncode == 1
    assert refusal.stderr.startswith("kvrelay: vLLM is not installed")


@pytest.mark.engine
@pytest.mark.matrix
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_beside_vllm_up_serves_from_outside_the_checkout(sources, source, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    pip(home, "install", "--no-deps", sources[source])
    # A folder named in a .pth file has its own .pth files ignored, the editable install's included.
    site_packages = next(home.glob("lib/*/site-packages"))
    (site_packages / "vllm.pth").write_text(sysconfig.get_path("purelib"))
    assert {Path(origin).parents[1] for origin in origins(home, PACKAGES)} == {site_packages}

    model = tiny_model()
    with up(tmp_path, "--model", model, kvrelay=[home / "bin/kvrelay"]) as (cluster, addresses):
        cluster.wait_for(lambda: answers(f"http://{addresses.clients}/health"))
        transfer = disaggregate(addresses.clients, addresses.control, model)
        assert (transfer.prefill, transfer.decode) == ("prefill-0", "decode-0")
        cluster.wait_for(lambda: f"Serving at http://{addresses.clients}" in cluster.output)
        assert cluster.stop() == 0
