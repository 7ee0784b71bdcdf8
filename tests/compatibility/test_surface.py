"""All that users could depend on in the released commit is still there."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay_core.engine_config import ConnectorConfig, PrefixKeys, Ticket
from kvrelay_core.experts_config import ExpertsConfig
from tests.compatibility.cluster import Version
from tests.compatibility.surface import documented_reasons, surface_of

pytestmark = pytest.mark.slow

CONTROL, SIDECAR = "controlplane/kvrelay_controlplane", "sidecar/kvrelay_sidecar"
# Each row is a category, a file of the release, a text there, its replacement, and a statement that
# is then lost. The faults are planted in a copy of the release, whose files never change.
FAULTS = [
    ("options", "cli/kvrelay_cli/sidecar.py", '"kv-advertise"', '"kv-public"',
     "kvrelay sidecar --kv-advertise takes 1 values"),
    ("options", "cli/kvrelay_cli/instances.py", "] = 600", "] = 60",
     "kvrelay instances drain --timeout defaults to 600"),
    ("options", "cli/kvrelay_cli/transfers.py", 'envvar="KVRELAY_LIVE", ', "",
     "kvrelay transfers list --live reads KVRELAY_LIVE"),
    ("options", "cli/kvrelay_cli/control.py", '"recompute", "fail"]', '"recompute"]',
     "kvrelay control --on-failure accepts fail"),
    ("options", "cli/kvrelay_cli/main.py", "app.command()(ffn)", "",
     "kvrelay ffn"),
    ("policy defaults", f"{CONTROL}/policy.py", "= 10_000", "= 1_000",
     "the policy's history_size is 10000"),
    ("variables", f"{CONTROL}/shell/store/etcd_members.py", '"USER"', '"WHO"',
     "KVRELAY_ETCD_USER"),
    ("exit codes", "cli/kvrelay_cli/admin.py", "NOT_FOUND = 4", "NOT_FOUND = 1",
     "instances get absent exits with 4"),
    ("json keys", "cli/kvrelay_cli/instances.py", ' | {"removed": change.removed}', "",
     "instances watch ID --json has .removed"),
    ("headers", f"{SIDECAR}/gateway/responder.py", '"x-request-id"', '"x-id"',
     "a long prompt gets x-request-id"),
    ("headers", f"{SIDECAR}/wire.py", "x-kvrelay-failure", "x-kvrelay-fault",
     "the source has x-kvrelay-failure"),
    ("reasons", f"{SIDECAR}/api/splitting.py", '"beam_search"', '"beams"',
     "use_beam_search is local for beam_search"),
    ("reasons", f"{SIDECAR}/gateway/placement.py", '"shutting_down"', '"leaving"',
     "the source has shutting_down"),
    ("routes", f"{SIDECAR}/gateway/server.py", 'add_get("/ping"', 'add_get("/pong"',
     "a sidecar answers GET /ping"),
    ("metrics", f"{SIDECAR}/metrics.py", '"kind"', '"outcome"',
     "kvrelay_sidecar_failovers_total has the labels ['kind']"),
    ("metrics", f"{CONTROL}/shell/gauges.py", "{name} gauge", "{name} untyped",
     "kvrelay_free_blocks is a gauge"),
    ("metrics", "experts/kvrelay_experts/worker/metrics.py", '"batches"', '"merges"',
     "kvrelay_ffn_batches_total is a counter"),
    ("spans", f"{CONTROL}/shell/spans.py", '"kvrelay.pull"', '"kvrelay.read"',
     "kvrelay.pull"),
    ("spans", "experts/kvrelay_experts/spans.py", '"ffn.call"', '"call"',
     "ffn.call"),
    ("helm values", "deploy/helm/kvrelay/values.yaml", "  pullPolicy: IfNotPresent\n", "",
     ".image.pullPolicy defaults to 'IfNotPresent'"),
    ("compose services", "docker-compose.yml", "\n  control:", "\n  leader:",
     "docker-compose.yml has services.control"),
    ("entry points", "experts/kvrelay_experts/plugin.py", "def register", "def install",
     "vllm.general_plugins has kvrelay_experts"),
    ("python names", "proto/kvrelay/client.py", "timeout: float = 10.0", "timeout: float = 9.0",
     "kvrelay.client.connect: timeout defaults to 10.0"),
    ("python names", "connector/kvrelay_connector/connector.py", "class KvRelayConn", "class Conn",
     "kvrelay_connector.connector.KvRelayConnector"),
]  # fmt: skip
CATEGORIES = sorted({category for category, *_ in FAULTS})


def with_faults(released, tree):
    shutil.copytree(released.tree, tree, dirs_exist_ok=True)
    for _, name, text, replacement, _ in FAULTS:
        source = (tree / name).read_text()
        assert text in source, name
        (tree / name).write_text(source.replace(text, replacement))
    return Version(tree)


@pytest.fixture(scope="module")
def surfaces(released, today, tmp_path_factory):
    """A future for each version's surface. Their clusters mostly wait, so they run side by side."""
    damaged = with_faults(released, tmp_path_factory.mktemp("damaged"))
    versions = {"released": released, "today": today, "damaged": damaged}
    docs = released.tree / "docs"
    with ThreadPoolExecutor(len(versions)) as pool:
        return {
            name: pool.submit(surface_of, version, tmp_path_factory.mktemp(f"{name}-logs"), docs)
            for name, version in versions.items()
        }


@pytest.fixture
def promised(surfaces):
    return surfaces["released"].result()


def lost(category, before, after):
    return sorted(before[category] - after.get(category, set()))


@pytest.mark.parametrize("category", CATEGORIES)
def test_nothing_that_was_released_is_gone(promised, surfaces, category):
    assert lost(category, promised, surfaces["today"].result()) == []


@pytest.mark.parametrize(("category", "statement"), [(row[0], row[-1]) for row in FAULTS])
def test_a_planted_removal_is_caught(promised, surfaces, category, statement):
    assert statement in lost(category, promised, surfaces["damaged"].result())


def test_every_category_is_compared(promised):
    assert sorted(promised) == CATEGORIES


def test_the_comparison_sees_all_that_the_release_documented(promised, released):
    docs = released.tree / "docs"
    text = (docs / "observability.md").read_text()
    tabled = re.findall(r"^\| `(kvrelay_\w+)` \|(.*?)\|", text, re.MULTILINE)
    labels = {name: sorted(re.findall(r"\w+", cell)) for name, cell in tabled}
    assert {f"{name} has the labels {its}" for name, its in labels.items()} <= promised["metrics"]
    assert sum(" is a " in statement for statement in promised["metrics"]) == 54

    cells = re.findall(r"^\| (`kvrelay\..*?) \|", text, re.MULTILINE)
    spans = set(re.findall(r"[\w.]+", " ".join(cells)))
    assert len(spans) == 9 and spans <= promised["spans"]

    reasons = {f"the source has {reason}" for reason in documented_reasons(docs)}
    assert len(reasons) == 23 and reasons <= promised["reasons"]

    codes = re.findall(r"^\| (\d+) \|", (docs / "cli.md").read_text(), re.MULTILINE)
    assert {statement.split()[-1] for statement in promised["exit codes"]} == set(codes)


def test_every_admin_command_is_run(promised):
    commands = re.findall(r"^kvrelay (.*) --json takes", "\n".join(promised["options"]), re.M)
    assert len(commands) == 15
    for command in commands:
        assert any(statement.startswith(command) for statement in promised["json keys"]), command


def test_todays_engines_read_the_settings_that_the_released_sidecar_writes(released):
    written = released.run_program("write_settings")
    for kind, params in ((Ticket, written["ticket"]), (PrefixKeys, written["prefix"])):
        assert kind.from_params(params).to_params() == params
    experts = ExpertsConfig.parse(written["experts"])
    assert json.loads(experts.to_json()) == json.loads(written["experts"])

    theirs = written["connector"]
    extra = theirs["kv_connector_extra_config"]
    ours = json.loads(ConnectorConfig.parse(extra).kv_transfer_config())
    del extra["role"]  # It is accepted, and nothing in today's engines depends on it.
    for key in ("kv_connector", "kv_connector_module_path", "kv_connector_extra_config"):
        assert ours[key] == theirs[key]
