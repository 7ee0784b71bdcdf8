"""Running `kvrelay check` against a fleet, and what it must say."""

import json
import os
import subprocess
import sys
from collections import Counter

from kvrelay_cli.admin import Exit
from tests.engines.checks import COMPUTED, TRANSFERRED
from tests.engines.processes import eventually


def run_check(fleet, *options, expect=0):
    """The links of its report, and what it said on stderr."""
    command = [sys.executable, "-m", "kvrelay_cli", "check", "--json", "--prompt-tokens=600"]
    command += [f"--control={fleet.address}", *options]
    result = subprocess.run(command, env=os.environ | fleet.env, capture_output=True, text=True)
    assert result.returncode == expect, result.stdout + result.stderr
    print(result.stdout)
    return json.loads(result.stdout)["links"], result.stderr


def assert_sound(fleet, *options):
    """The check passes, and vLLM's own counters show that KV moved and that no cache served it."""

    def counters():
        return sum((each.engine_metrics() for each in fleet.instances.values()), Counter())

    before = counters()
    links, _ = run_check(fleet, *options)
    pulled = sum(
        fleet.admin.transfer(id).tokens_pulled for link in links for id in link["transfers"]
    )
    for link in links:
        assert link["verdict"] == "sound"
        assert link["distance"] <= link["tolerance"] < link["scrambled_distance"]
        assert link["bytes_per_second"] > 0 and link["exposed_ms"] >= 0

    def counters_agree():
        counted = counters() - before
        assert counted[TRANSFERRED] == pulled > 0
        assert counted[COMPUTED] + counted[TRANSFERRED] == counted["vllm:prompt_tokens_total"]

    eventually(counters_agree, timeout=20)
    return links


def assert_misplaced(fleet, prefill, decode):
    """The check names the link, although the transfer itself passed its checksums."""
    (link,), complaint = run_check(fleet, "--from", prefill, "--to", decode, expect=Exit.UNSOUND)
    assert complaint == f"kvrelay: unsound: {prefill} → {decode}\n"
    assert "its checksums held" in link["detail"]
    assert link["distance"] > link["tolerance"]
