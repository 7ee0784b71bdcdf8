"""The code of the last release, taken from git history, to run beside today's."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.project.tools import ROOT, run

COMMIT = "3c029d1"
_PACKAGES = ["proto", "core", "controlplane", "sidecar", "connector", "experts", "cli"]
_LOCATE = """
import importlib.util, sys
for name in sys.argv[1:]:
    print(importlib.util.find_spec(name).origin)
"""


def unpack(folder):
    """Write the released commit's files into `folder`."""
    if not (ROOT / ".git").exists():
        pytest.skip(f"it needs a git clone, for the released commit {COMMIT}")
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks the released commit {COMMIT}: run `git fetch --unshallow`")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")


def importing(tree):
    """The variables that make a process import kvrelay from the checkout at `tree`.

    Today's code is installed too, and would silently stand in for a package that the path misses.
    So this asks a process where it finds each package.
    """
    env = {"PYTHONPATH": os.pathsep.join(str(tree / package) for package in _PACKAGES)}
    names = [marker.parent.name for marker in ROOT.glob("*/kvrelay*/py.typed")]
    origins = run(sys.executable, "-c", _LOCATE, *names, env=os.environ | env).splitlines()
    strays = [origin for origin in origins if Path(origin).parents[2] != tree]
    assert origins and not strays, f"these are not from {tree}: {strays}"
    return env


def released_env(folder):
    """Unpack the release into `folder`, and return the variables that make a process import it."""
    unpack(folder)
    return importing(folder)
