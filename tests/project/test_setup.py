"""The pins are installed with --no-deps, so nothing but these tests notices a gap in them."""

import os
import runpy
import subprocess
import sys
import tomllib
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.engines.builds import CPU_BUILD
from tests.project.tools import ROOT

LEFT_OUT = {"torchvision", "torchaudio", "torchcodec", "triton", "nixl-cu13"}
# The makers' wheel wants these for its CUDA kernels, and the stand-in kernels never reach them.
FOR_CUDA = {
    *("apache-tvm-ffi", "fastsafetensors", "flashinfer-python", "humming-kernels", "instanttensor"),
    *("nvidia-cudnn-frontend", "nvidia-cutlass-dsl", "nvtx", "pynvvideocodec", "quack-kernels"),
    *("tilelang", "tokenspeed-mla", "torch"),
}


def applies(requirement):
    return not requirement.marker or requirement.marker.evaluate({"extra": ""})


def pins(*names):
    lines = [line for n in names for line in (ROOT / "requirements" / n).read_text().splitlines()]
    pinned = [Requirement(line.rstrip("\\")) for line in lines if line[:1].isalpha()]
    return {pin.name: str(pin.specifier).removeprefix("==") for pin in pinned if applies(pin)}


@pytest.mark.every_release
@pytest.mark.parametrize("extra", [(), ("dev.txt",)])
def test_the_pins_meet_every_requirement(extra):
    build, excused = ("cpu", LEFT_OUT) if CPU_BUILD else ("newest", LEFT_OUT | FOR_CUDA)
    vllm = f"vllm-{build}.txt", f"vllm-{build}-needs.txt"
    pinned = pins("runtime.txt", "torch-cpu.txt", *vllm, *extra)
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needs += [need for name in pinned for need in requires(name) or ()]
    unmet = [
        str(need)
        for need in map(Requirement, needs)
        if applies(need)
        and (name := canonicalize_name(need.name)) not in excused
        and not (name in pinned and need.specifier.contains(pinned[name], prereleases=True))
    ]
    assert unmet == []


def test_an_unsupported_platform_is_told_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("sys.argv", ["install.py", str(tmp_path / "venv"), "dev"])
    with pytest.raises(SystemExit, match=r"this is Darwin .* Install vLLM"):
        runpy.run_path(ROOT / "scripts/install.py", run_name="__main__")
    assert not (tmp_path / "venv").exists()


def test_the_control_plane_installs_on_arm64(tmp_path, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    monkeypatch.setattr("sys.argv", ["install.py", str(tmp_path), "control"])
    (tmp_path / "bin").mkdir()
    for name in ("python", "pip"):
        (tmp_path / "bin" / name).write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/calls"')
        (tmp_path / "bin" / name).chmod(0o755)
    runpy.run_path(ROOT / "scripts/install.py", run_name="__main__")
    [install] = [line for line in (tmp_path / "calls").read_text().splitlines() if "pip i" in line]
    assert install.endswith(f"{ROOT}[etcd]")


def test_a_step_falls_back_and_runs_again_only_when_its_input_changes(tmp_path):
    calls = tmp_path / "calls"
    python = tmp_path / "bin/python"
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\nfor last; do :; done; echo $last >> "{calls}"; [ $last = good ]')
    python.chmod(0o755)
    environment = runpy.run_path(ROOT / "scripts/install.py")["Environment"](tmp_path)
    source = ROOT / "requirements/dev.txt"
    for _ in range(2):
        environment.install(source, ["bad"], ["good"])
    for _ in range(2):
        with pytest.raises(SystemExit, match="could not install"):
            environment.install(source, ["worse"])
    assert calls.read_text().split() == ["bad", "good", "worse", "worse"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    ["def test(): pytest.skip('absent')", "pytest.skip('absent', allow_module_level=True)"],
)
def test_ci_fails_on_a_skip(tmp_path, source):
    (tmp_path / "conftest.py").write_text((ROOT / "tests/conftest.py").read_text())
    (tmp_path / "test_it.py").write_text(f"import pytest\n{source}")
    (tmp_path / "test_other.py").write_text("def test(): pass")

    def status(forbid):
        env = {"KVRELAY_TESTS_FORBID_SKIPS": forbid, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        env["PYTHONPATH"] = str(ROOT)
        command = (sys.executable, "-m", "pytest")
        return subprocess.run(command, cwd=tmp_path, env=os.environ | env).returncode

    assert status("") == 0
    assert status("1") != 0
