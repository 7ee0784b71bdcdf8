"""The GPU tests must run on a machine that has torch and none of an engine's other packages."""

import subprocess
import sys

import pytest

from tests.project.tools import ROOT


@pytest.mark.slow
def test_the_gpu_tests_import_no_engine():
    script = "import sys, tests.gpu.test_cuda; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "kvrelay_connector.memory.staging" in loaded
    assert {"vllm", "transformers", "safetensors", "nixl"}.isdisjoint(loaded)
