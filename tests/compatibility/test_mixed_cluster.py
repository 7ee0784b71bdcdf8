"""The released client, command and sidecar work with today's control plane and sidecars."""

import itertools
import os
import re
import subprocess
import sys

import pytest

from kvrelay.v1 import types_pb2 as types
from tests.compatibility.admin_commands import REQUEST_ID, expected_code, run_admin_commands
from tests.compatibility.cluster import PROMPT_TOKENS, Cluster
from tests.released import importing

pytestmark = pytest.mark.slow

PREFILLS, DECODES = ("prefill-new", "prefill-old"), ("decode-new", "decode-old")
NAMES = DECODES + PREFILLS


@pytest.fixture(scope="module")
def cluster(today, released, tmp_path_factory):
    sidecars = {name: released if name.endswith("old") else today for name in NAMES}
    with Cluster(tmp_path_factory.mktemp("mixed"), today, sidecars) as cluster:
        yield cluster


def test_the_released_command_loads_only_released_code(released):
    command = (sys.executable, "-v", "-m", "kvrelay_cli", "--version")
    result = subprocess.run(command, env=os.environ | released.env, capture_output=True, text=True)
    assert result.stdout.startswith("kvrelay "), result.stderr
    loaded = re.findall(r"code object from '?(.*/(?:proto/kvrelay|kvrelay_\w+)/.*)", result.stderr)
    assert any("kvrelay_cli" in path and "__main__" in path for path in loaded)
    assert [path for path in loaded if not path.startswith(f"{released.tree}/")] == []


def test_a_tree_that_lacks_a_package_is_refused(released, tmp_path):
    for folder in released.tree.iterdir():
        if folder.name != "sidecar":
            (tmp_path / folder.name).symlink_to(folder)
    with pytest.raises(AssertionError, match=r"not from .*kvrelay_sidecar"):
        importing(tmp_path)


@pytest.mark.parametrize(("prefill", "decode"), [*itertools.product(PREFILLS, DECODES)])
def test_any_gateway_serves_a_request_through_any_pair(cluster, prefill, decode):
    with cluster.drained(*set(NAMES) - {prefill, decode}):
        for gateway, stream in itertools.product(NAMES, (False, True)):
            response = cluster.post(gateway, stream=stream)
            assert response.status_code == 200, response.text
            assert response.text.count('" word"') == (3 if stream else 1)
            assert response.text.endswith("data: [DONE]\n\n") == stream
            transfer = cluster.finished_transfer(response)
            assert transfer.state == types.TRANSFER_STATE_COMPLETED, transfer
            assert (transfer.prefill, transfer.decode) == (prefill, decode)
            assert (transfer.tokens_pulled, len(transfer.attempts)) == (PROMPT_TOKENS, 1)


@pytest.mark.parametrize(("gateway", "other"), [DECODES, DECODES[::-1]])
def test_a_local_request_runs_on_an_instance_of_the_other_version(cluster, gateway, other):
    with cluster.drained(*set(NAMES) - {other}):
        for fields, reason in (
            ({"prompt": [1, 2]}, "short_prompt"),
            ({"use_beam_search": True}, "beam_search"),
        ):
            response = cluster.post(gateway, **fields)
            assert (response.status_code, response.headers["x-kvrelay-reason"]) == (200, reason)


def test_every_admin_command_of_the_release_works(cluster, released):
    outcomes = run_admin_commands(released, cluster, "decode-old")
    assert {line: outcome.code for line, outcome in outcomes.items()} == {
        line: expected_code(line) for line in outcomes
    }
    assert [line for line, it in outcomes.items() if it.code in (0, 130) and not it.output] == []

    def printed(line):
        return outcomes[f"{line} --json"].json

    assert printed("status")["ready_instances"] == len(NAMES)
    assert [instance["id"] for instance in printed("instances list")] == list(NAMES)
    assert printed("instances set-role ID both")["role"] == "both"
    assert printed("instances clear-role ID")["role"] == "prefill"
    assert printed("instances evict ID")["state"] == "evicted"
    assert printed("instances drain ID --wait")["state"] == "drained"
    assert printed("instances resume ID")["state"] == "ready"
    assert printed(f"transfers get {REQUEST_ID}")["tokens_pulled"] == PROMPT_TOKENS
    assert printed("transfers watch")["id"] == printed("transfers cancel ID")["id"]
    assert printed("transfers cancel ID")["state"] == "cancelled"
    assert cluster.admin.policy().max_queued == 99


def test_every_method_of_the_released_client_works(cluster, released):
    finished = cluster.finished_transfer(cluster.post("decode-new"))
    with cluster.live_transfer("decode-new") as live:
        methods = released.run_program("use_client", cluster.control.address, finished.id, live.id)
    assert methods["used"] == methods["public"]
