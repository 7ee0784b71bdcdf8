"""Imports point one way, so that each part installs and runs without those above it."""

import sys

import pytest

from tests.project.import_graph import chains, cycle, read_graph, within
from tests.project.tools import ROOT, run

SHARED = {"kvrelay", "kvrelay_core"}
MAY_IMPORT = {
    "kvrelay": set(),
    "kvrelay_core": {"kvrelay"},
    "kvrelay_controlplane": SHARED,
    "kvrelay_sidecar": SHARED,
    "kvrelay_connector": SHARED | {"vllm", "torch"},
    "kvrelay_experts": SHARED | {"kvrelay_connector", "vllm", "torch"},
    "kvrelay_cli": SHARED | {"kvrelay_controlplane", "kvrelay_sidecar", "kvrelay_experts"},
}
GOVERNED = {*MAY_IMPORT, "vllm", "torch", "tests", "benchmarks"}

SHELL = "kvrelay_controlplane.shell"
PURE = [
    "kvrelay_controlplane",
    "kvrelay_sidecar.api",
    "kvrelay_connector.state.leases",
    "kvrelay_connector.state.loads",
    "kvrelay_connector.state.exports",
    "kvrelay_connector.state.pulls",
]
# A clock or a random number would make a simulation's seed worthless, as I/O would.
IMPURE = {
    *(SHELL, "grpc", "asyncio", "aiohttp", "uvloop", "socket", "ssl", "select", "subprocess"),
    *("os", "pathlib", "sqlite3", "logging", "opentelemetry", "prometheus_client"),
    *("time", "datetime", "random", "secrets", "uuid", "vllm", "torch"),
}


@pytest.fixture(scope="module")
def graph():
    return read_graph(*(marker.parent for marker in ROOT.glob("*/kvrelay*/py.typed")))


def upward(graph, package):
    forbidden = GOVERNED - MAY_IMPORT[package] - {package}
    modules = [module for module in graph if within(module, package)]
    assert modules
    return [(m, name) for m in modules for name in graph[m] if within(name, *forbidden)]


def impurities(graph, logic):
    modules = [module for module in graph if within(module, logic) and not within(module, SHELL)]
    assert modules
    return [chain for module in modules for chain in chains(graph, module, IMPURE)]


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_what_is_below_it(graph, package):
    assert upward(graph, package) == []


def test_no_modules_import_each_other(graph):
    assert cycle(graph) == set()


@pytest.mark.parametrize("logic", PURE)
def test_logic_loads_no_io_even_through_other_modules(graph, logic):
    assert impurities(graph, logic) == []


def test_nothing_imports_pickle(graph):
    assert [m for m in graph for name in graph[m] if within(name, "pickle", "cloudpickle")] == []


def test_the_client_needs_only_grpc_and_the_stubs(graph):
    names = {name.partition(".")[0] for name in graph["kvrelay.client"]}
    assert names - sys.stdlib_module_names == {"grpc", "kvrelay"}


def test_the_command_starts_without_its_heavy_parts():
    loaded = run(sys.executable, "-c", "import sys, kvrelay_cli.main; print(*sys.modules)").split()
    assert "kvrelay_cli.status" in loaded
    assert {"vllm", "torch", "aiohttp"}.isdisjoint(loaded)


# Each check can fail.


def with_import(graph, module, name):
    return graph | {module: graph[module] | {name}}


def test_an_upward_import_is_caught(graph):
    fault = "kvrelay_core.names", "kvrelay_sidecar.api.calls"
    assert upward(with_import(graph, *fault), "kvrelay_core") == [fault]


def test_a_cycle_is_caught(graph):
    ends = "kvrelay_controlplane.fleet.ranking", "kvrelay_controlplane.cluster"
    assert cycle(with_import(graph, *ends)) > set(ends)


@pytest.mark.parametrize(
    ("logic", "module", "name"),
    [
        (PURE[0], "kvrelay_controlplane.transfers.tracker", f"{SHELL}.runtime"),
        (PURE[0], "kvrelay_controlplane.controllers.experts.shard_table", "asyncio"),
        (PURE[0], "kvrelay_controlplane.fleet.ledger", "kvrelay.v1.admin_pb2_grpc"),
        (PURE[1], "kvrelay_sidecar.api.calls", "aiohttp.web"),
        (PURE[2], "kvrelay_connector.scheduler", "vllm.config"),
        (PURE[3], "kvrelay_connector.state.loads", "time"),
        (PURE[4], "kvrelay_connector.state.exports", "kvrelay_core.credentials"),
        (PURE[5], "kvrelay_connector.state.fetch", "socket"),
    ],
)
def test_io_in_logic_is_caught(graph, logic, module, name):
    found = impurities(with_import(graph, module, name), logic)
    assert any(f"{module} -> {name}" in chain for chain in found)


@pytest.mark.parametrize(
    "statement",
    [
        "import top.inner.b",
        "from top.inner import b",
        "from top.inner.b import thing",
        "from . import b",
        "from ..inner.b import thing",
        "def late():\n    from top.inner import b",
    ],
)
def test_an_import_is_seen_however_it_is_written(tmp_path, statement):
    (inner := tmp_path / "top" / "inner").mkdir(parents=True)
    (inner / "a.py").write_text(statement)
    (inner / "b.py").write_text("import top.inner.a")
    assert cycle(read_graph(inner.parent)) == {"top.inner.a", "top.inner.b"}
