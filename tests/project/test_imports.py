"""The rules about imports that the contracts in pyproject.toml cannot state, and proof that those
contracts can fail. `make lint` checks the contracts themselves."""

import graphlib
import os
import re
import shutil
import subprocess
import sys
import tomllib

import grimp
import pytest

from tests.project.tools import ROOT, run

LINTER = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
FAULTS = {
    "packages": ("kvrelay_core.names", "kvrelay_sidecar.api"),
    "engine-code": ("kvrelay_cli.status", "torch"),
    "control-plane-layers": ("kvrelay_controlplane.fleet.ranking", "kvrelay_controlplane.cluster"),
    "shell-layers": ("kvrelay_controlplane.shell.runtime", "kvrelay_controlplane.shell.web"),
    "sidecar-layers": ("kvrelay_sidecar.http.client", "kvrelay_sidecar.gateway"),
    "connector-layers": ("kvrelay_connector.layout.groups", "kvrelay_connector.worker"),
    "cycles": ("kvrelay_cli.status", "kvrelay_cli.main"),
    "no-io": ("kvrelay_controlplane.fleet.ledger", "kvrelay.v1.admin_pb2_grpc"),
    "no-io-in-parents": ("kvrelay_sidecar.gateway.__init__", "time"),
    "no-torch": ("kvrelay_connector.state.loads", "torch"),
    "vllm": ("kvrelay_connector.worker.connector_worker", "vllm.config"),
    "never": ("kvrelay_experts.wire", "pickle"),
}
"""For each contract, a module and an import there that breaks it."""


@pytest.fixture(scope="module")
def imports():
    """The names that each module imports, in its functions too."""
    packages = LINTER["root_packages"]
    graph = grimp.build_graph(*packages, include_external_packages=True, cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def test_the_linter_sees_every_package():
    packages = {marker.parent.name for marker in ROOT.glob("*/kvrelay*/py.typed")}
    contracts = {contract["id"]: contract for contract in LINTER["contracts"]}
    assert set(LINTER["root_packages"]) == packages
    assert set(contracts["cycles"]["ancestors"]) == packages
    assert set(contracts["never"]["source_modules"]) == packages


def test_no_cycle_passes_through_a_package_itself(imports):
    """The linter looks for cycles among a package's children, and leaves out its __init__.py."""
    graphlib.TopologicalSorter(imports).prepare()


def test_the_client_needs_only_grpc_and_the_stubs(imports):
    names = {name.partition(".")[0] for name in imports["kvrelay.client"]}
    assert names - sys.stdlib_module_names == {"grpc", "kvrelay"}


def test_the_command_starts_without_its_heavy_parts():
    loaded = run(sys.executable, "-c", "import sys, kvrelay_cli.main; print(*sys.modules)").split()
    assert "kvrelay_cli.status" in loaded
    assert {"vllm", "torch", "aiohttp"}.isdisjoint(loaded)


@pytest.mark.slow
def test_each_contract_catches_a_planted_import(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for marker in ROOT.glob("*/kvrelay*/py.typed"):
        shutil.copytree(marker.parent, tmp_path / marker.parent.name)
    for module, name in FAULTS.values():
        file = tmp_path / f"{module.replace('.', '/')}.py"
        file.write_text(f"{file.read_text()}\n\ndef planted():\n    import {name}\n")

    # The linter prefers the packages in its working directory to the installed ones.
    program = "from importlinter.cli import lint_imports_command as lint; lint(['--no-cache'])"
    command, env = (sys.executable, "-c", program), os.environ | {"COLUMNS": "200"}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 1, result.stdout + result.stderr
    broken = re.findall(r"^(.*) BROKEN", result.stdout, re.MULTILINE)
    assert broken == [contract["name"] for contract in LINTER["contracts"]], result.stdout
    assert list(FAULTS) == [contract["id"] for contract in LINTER["contracts"]]
