"""The contract tests again, against the Python files of the makers' newest wheel."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

NEWEST = Path(sys.prefix) / "share/kvrelay-tests/vllm-0.35"
PROGRAM = """
import sys, pytest, vllm
assert vllm.__version__.startswith("0.35."), vllm.__file__
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""


@pytest.mark.matrix
def test_the_contract_holds_for_the_newest_release(engine_env):
    assert NEWEST.is_dir(), "`make setup` unpacks it"
    contracts = sorted(Path(__file__).parent.glob("test_vllm_*.py"))
    assert contracts
    env = {
        "PYTHONPATH": str(NEWEST),
        "PYTHONDONTWRITEBYTECODE": "",  # Nothing has compiled these files.
        # In a shared cache, each release would keep replacing what the other knows of a model.
        "VLLM_CACHE_ROOT": f"{NEWEST}-cache",
    }
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, *contracts],
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
