"""The guards of `make test-gpu` and its offline bundle. `make gpu-rehearsal` tests the rest."""

import os
import subprocess
import sys

import pytest

from tests.gpu.bundle import build
from tests.project.tools import ROOT


def test_without_a_gpu_nothing_is_installed(tmp_path):
    command = [sys.executable, ROOT / "scripts/install.py", tmp_path / "venv", "gpu-tests"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PIP_NO_INDEX": "1"}
    result = subprocess.run(command, env=hidden, capture_output=True, text=True)
    assert result.returncode == 1 and "need an NVIDIA GPU" in result.stderr
    assert not (tmp_path / "venv").exists()


def test_the_bundle_carries_the_versions_that_the_other_tests_run():
    pins = "".join((build.REQUIREMENTS / name).read_text() for name in build.PINS)
    assert build.carried() and all("==" in pin and pin in pins for pin in build.carried())


def test_a_bundle_that_is_too_large_is_not_left_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "LIMIT", 1 << 20)
    build.write(tmp_path / "small", {"member": bytes(1 << 19)})
    with pytest.raises(SystemExit, match=r"takes 1\.5 MiB, and must stay under 1"):
        build.write(tmp_path / "large", {"member": bytes(3 << 19)})
    assert [path.name for path in tmp_path.iterdir()] == ["small"]
