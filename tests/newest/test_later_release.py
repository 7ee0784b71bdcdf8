"""A release newer than any tested, played by the newest one under a higher version number."""

import ast
import pkgutil
import re
import sys

import pytest

from kvrelay_connector.adapter import untested
from kvrelay_connector.adapter.vllm_surface import CONNECTOR, OFFLOADING
from kvrelay_core.errors import SetupError
from kvrelay_experts.vllm_surface import EXPERTS
from tests.project.tools import ROOT

pytestmark = pytest.mark.slow

SURFACE = {**CONNECTOR, **OFFLOADING, **EXPERTS} | {
    path: f"{CONNECTOR[path]} {EXPERTS[path]}" for path in CONNECTOR.keys() & EXPERTS.keys()
}
# The adapters use these on objects that are in no list, and listed classes happen to have them too.
NAMESAKES = {"register", "set"}
BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"


@pytest.fixture
def load(monkeypatch):
    """Imports one of our modules afresh, as an engine of vLLM 99.1 would."""
    import vllm

    monkeypatch.setattr(vllm, "__version__", "99.1.0")

    def load(module="kvrelay_connector.connector"):
        before = dict(sys.modules)
        ours = [name for name in before if name.startswith(("kvrelay_connector", "kvrelay_exp"))]
        try:
            for name in ours:
                del sys.modules[name]
            return pkgutil.resolve_name(f"{module}:")
        finally:
            for name in sys.modules.keys() - before.keys():
                if name.startswith("kvrelay"):
                    del sys.modules[name]
            sys.modules.update(before)

    return load


def test_one_that_has_all_that_we_use_starts_with_a_warning(load, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "logging.Logger.warning", lambda _, text, *values, **__: warnings.append(text % values)
    )
    assert load().KvRelayConnector
    [warning] = [warning for warning in warnings if "kvrelay" in warning]
    assert "vLLM 99.1.0" in warning and "kvrelay check" in warning


def test_everything_that_is_missing_is_named(load, monkeypatch):
    from vllm.v1.request import Request

    monkeypatch.delattr("vllm.v1.core.block_pool.BlockPool.touch")
    monkeypatch.delattr("vllm.v1.core.sched.output.SchedulerOutput")
    monkeypatch.setitem(sys.modules, "vllm.model_executor.layers.mamba.mamba_utils", None)
    monkeypatch.setattr(Request, "__init__", lambda self: None)
    with pytest.raises(SetupError, match=r"vLLM 99\.1\.0") as refusal:
        load()
    assert set(re.findall(r"vllm\.[\w.]+\w", str(refusal.value))) >= {
        "vllm.v1.core.block_pool.BlockPool.touch",
        "vllm.v1.core.sched.output.SchedulerOutput",
        "vllm.model_executor.layers.mamba.mamba_utils",
        "vllm.v1.request.Request.block_hashes",
    }


@pytest.mark.parametrize(
    "replacement",
    [None, lambda self, request, now: None, lambda self: None, property(lambda self: None)],
    ids=["gone", "another argument", "one fewer", "a property"],
)
def test_a_hook_that_has_changed_is_named(load, monkeypatch, replacement):
    hook = f"{BASE}.KVConnectorBase_V1.on_new_request"
    monkeypatch.setattr(hook, replacement) if replacement else monkeypatch.delattr(hook)
    with pytest.raises(SetupError, match="the hook on_new_request"):
        load()


def test_a_new_hook_that_every_connector_must_have_is_named(load, monkeypatch):
    base = pkgutil.resolve_name(f"{BASE}:KVConnectorBase_V1")
    monkeypatch.setattr(base, "novelty", base.build_connector_meta, raising=False)
    monkeypatch.setattr(base, "__abstractmethods__", base.__abstractmethods__ | {"novelty"})
    with pytest.raises(SetupError, match="a new hook, novelty"):
        load()


def test_what_only_remote_experts_use_stops_only_them(load, monkeypatch):
    import kvrelay_experts.layers  # noqa: F401  Let vLLM finish its own imports first.

    assert load("kvrelay_experts.attention.loader").AttentionLoader
    monkeypatch.delattr("vllm.forward_context.override_forward_context")
    assert load().KvRelayConnector
    for module in ("kvrelay_experts.attention.loader", "kvrelay_experts.worker.model"):
        with pytest.raises(SetupError, match=r"vllm\.forward_context\.override_forward_context"):
            load(module)


def sources(*folders):
    return [
        path.read_text()
        for folder in folders
        for path in (ROOT / folder).rglob("*.py*")
        if path.suffix != ".pyc"
    ]


def nodes(texts):
    return [node for text in texts for node in ast.walk(ast.parse(text))]


# state_sections.py uses vLLM's specs without importing them.
# A module that runs as a program serves only builds under another name, never the makers'.
ADAPTERS = nodes(
    text
    for text in sources("connector", "experts")
    if re.search(r"^\s*(from|import) vllm", text, re.MULTILINE) and '"__main__"' not in text
) + nodes([(ROOT / "connector/kvrelay_connector/adapter/state_sections.py").read_text()])


def test_the_lists_have_every_import():
    listed = {path.replace(":", ".") for path in SURFACE}
    listed |= {f"{path}.{name}" for path in SURFACE for name in SURFACE[path].split()}
    listed |= {path.partition(":")[0] for path in SURFACE}
    imported = {
        f"{node.module}.{alias.name}"
        for node in ADAPTERS
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm"
        for alias in node.names
    }
    assert imported - listed == set()


def test_the_lists_have_every_attribute():
    """Without types, this takes an attribute for vLLM's if a listed class has one of that name,
    and neither our own code nor a common Python or torch object does."""
    import torch

    ours = {name for kind in (str, dict, list, torch.Tensor, torch.nn.Module) for name in dir(kind)}
    for node in nodes(sources("connector", "core", "experts", "proto")):
        match node:
            case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                ours.add(name)
            case ast.Attribute(attr=name, value=ast.Name(id="self"), ctx=ast.Store()):
                ours.add(name)
    used = {node.attr for node in ADAPTERS if isinstance(node, ast.Attribute)}
    unlisted = used - ours - {name for names in SURFACE.values() for name in names.split()}
    classes = {path: pkgutil.resolve_name(path) for path in SURFACE if ":" in path}
    found = [
        f"{path}.{name}"
        for path, cls in classes.items()
        for name in sorted(unlisted - NAMESAKES)
        if not name.startswith("__") and untested.has(cls, name)
    ]
    assert not found, "\n".join(["List these in vllm_surface.py:", *found])
