"""The checkout, and the outside programs that check it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def run(*command, **options):
    """The command's output. If it fails, so does the test, with all that it said."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def render_compose(*overrides, **env):
    files = [f"--file={name}" for name in ("docker-compose.yml", *overrides)]
    command = (program("docker-compose"), *files, "config", "--format=json")
    # Compose would print the token of whoever runs the tests.
    inherited = {name: value for name, value in os.environ.items() if name != "HF_TOKEN"}
    return json.loads(run(*command, cwd=ROOT, env=inherited | env))


def variables(service):
    """A rendered service's environment, less the variables that it would only pass on."""
    return {name: value for name, value in service["environment"].items() if value is not None}
