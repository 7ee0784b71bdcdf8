"""Imports point one way, so that each part installs and runs without those above it."""

import ast
import sys

import pytest

from tests.project.tools import ROOT, run

SHARED = {"kvrelay", "kvrelay_core"}
MAY_IMPORT = {
    "proto/kvrelay": set(),
    "core/kvrelay_core": {"kvrelay"},
    "controlplane/kvrelay_controlplane": SHARED,
    "sidecar/kvrelay_sidecar": SHARED,
    "connector/kvrelay_connector": SHARED | {"vllm", "torch"},
    "experts/kvrelay_experts": SHARED | {"kvrelay_connector", "vllm", "torch"},
    "cli/kvrelay_cli": SHARED | {"kvrelay_controlplane", "kvrelay_sidecar", "kvrelay_experts"},
}
GOVERNED = {folder.partition("/")[2] for folder in MAY_IMPORT} | {"vllm", "torch", "tests"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_package_imports_only_what_is_below_it(folder):
    forbidden = GOVERNED - MAY_IMPORT[folder] - {folder.partition("/")[2]}
    modules = list((ROOT / folder).rglob("*.py"))
    assert modules
    assert [(m.name, name) for m in modules for name in imports(m) if name in forbidden] == []


def test_nothing_imports_pickle():
    modules = [module for folder in MAY_IMPORT for module in (ROOT / folder).rglob("*.py")]
    assert [m.name for m in modules if {"pickle", "cloudpickle"} & set(imports(m))] == []


def test_the_client_needs_only_grpc_and_the_stubs():
    names = set(imports(ROOT / "proto/kvrelay/client.py"))
    assert names - sys.stdlib_module_names == {"grpc", "kvrelay"}


def test_the_command_starts_without_its_heavy_parts():
    loaded = run(sys.executable, "-c", "import sys, kvrelay_cli.main; print(*sys.modules)").split()
    assert "kvrelay_cli.status" in loaded
    assert {"vllm", "torch", "aiohttp"}.isdisjoint(loaded)
