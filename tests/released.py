"""The code of the last release, taken from git history, to run beside today's."""

import io
import os
import subprocess
import tarfile

import pytest

from tests.project.tools import ROOT

COMMIT = "3c029d1"
_PACKAGES = ["proto", "core", "controlplane", "sidecar", "connector", "experts", "cli"]


def released_env(folder):
    """Unpack it into `folder`, and return the variables that make a process import it."""
    if not (ROOT / ".git").exists():
        pytest.skip(f"it needs a git clone, for the released commit {COMMIT}")
    archive = subprocess.run(["git", "archive", COMMIT, *_PACKAGES], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks the released commit {COMMIT}: run `git fetch --unshallow`")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": os.pathsep.join(str(folder / package) for package in _PACKAGES)}
