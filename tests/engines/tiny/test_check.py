"""`kvrelay check` passes a sound cluster, and names a link on which KV is misplaced."""

import pytest

from kvrelay_cli.admin import Exit
from tests.engines.answers import greedy, token_ids
from tests.engines.check_command import assert_misplaced, assert_sound, run_check
from tests.engines.checks import check_batch
from tests.engines.miswiring import miswired

pytestmark = pytest.mark.engine


def test_a_sound_cluster_passes_and_keeps_its_policy(fleet):
    checksums = set()
    with fleet.policy(min_remote_tokens=4000):
        policy = fleet.admin.policy()
        with fleet.kv_rule(lambda _, passing: checksums.add(passing.read.checksum)):
            (link,) = assert_sound(fleet)
        assert fleet.admin.policy() == policy and not policy.checksum
    assert (link["prefill"], link["decode"], link["pairs"]) == ("prefill-0", "decode-0", 4)
    assert checksums == {True, False}


@pytest.mark.parametrize("fault", [{"layers": (1, 2)}, {"heads_of": [2]}], ids=["layers", "heads"])
def test_a_wrong_mapping_passes_the_checksums_and_fails_the_comparison(fleet, fault):
    with miswired(fleet.folder, **fault):
        assert_misplaced(fleet, "prefill-0", "decode-1")


def test_a_swap_on_one_wire_fails_the_checksums_of_the_link_that_uses_it(fleet, plain):
    def swap_halves(source, passing):
        if source.id == "prefill-1" and passing.index == 1:
            half = len(passing.data) // 2
            passing.data[:] = passing.data[half:] + passing.data[:half]

    with fleet.policy(link_failure_threshold=1), fleet.kv_rule(swap_halves):
        blocked = fleet.admin.status().blocked_pairs  # Other tests leave failures behind.
        links, complaint = run_check(fleet, "--to=decode-0", "--all-pairs", expect=Exit.UNSOUND)
        assert fleet.admin.status().blocked_pairs == blocked
    assert complaint == "kvrelay: unsound: prefill-1 → decode-0\n"
    assert [link["verdict"] for link in links] == ["sound", "unsound"]
    assert "checksum_mismatch" in links[1]["detail"]
    check_batch(fleet, plain, [greedy(token_ids(300, "after a check"))])
