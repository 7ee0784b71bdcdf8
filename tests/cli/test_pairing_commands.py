"""What the CLI shows of pairing and roles."""

from kvrelay.v1 import admin_pb2 as pb
from kvrelay_cli.admin import Exit
from tests.cli.commands import kvrelay


def test_status_has_the_counts_by_role_and_the_ffn_pools(admin):
    admin.status.recommendations.add(
        model="m", ready_prefill=1, prefill=3, ready_decode=4, decode=2
    )
    shards = [{"ready": ["f0"]}, {"loading": ["f1"]}]
    admin.status.expert_pools.add(model="moe", shards=shards, attention=["d"], gap="why")
    rows = {" ".join(line.split()) for line in kvrelay("status").splitlines()}
    assert {"m 1 3 4 2 0", "moe 1 of 2 2 1 why"} <= rows


def test_a_transfer_shows_its_forecast(admin):
    forecast = admin.transfers[0].attempts[0].forecast
    forecast.prefill_ms, forecast.prefill_tokens_per_second = 976, 2000
    forecast.link_bytes_per_second = 1e7
    shown = " ".join(kvrelay("transfers get t-0").split())
    assert "976 ms of prefill at 2,000 tokens/s, 0.0 ms exposed at 10.0 MB/s" in shown


def test_a_role_can_be_cleared_and_never_set_to_ffn(admin):
    kvrelay("instances clear-role decode-1")
    assert admin.requests[-1] == pb.SetInstanceRoleRequest(id="decode-1", clear=True)
    assert "'ffn' is not one of" in kvrelay("instances set-role decode-1 ffn", Exit.INVALID)


def test_a_transfer_shows_its_loan_and_what_each_end_wasted(admin):
    transfer = admin.transfers[0]
    transfer.previous_id = "t-9"
    counts = transfer.prefill_tokens
    counts.found, counts.pulled, counts.computed, counts.wasted = 128, 256, 2000, 1024
    shown = " ".join(kvrelay("transfers get t-0").split())
    assert "began with the loan t-9" in shown and "on decode" not in shown
    assert (
        "128 found, 0 loaded, 256 pulled, 2,000 computed, of which the cluster held 1,024" in shown
    )

    transfer.cached_only, transfer.end_token = True, 896
    assert "lends its cache, up to token 896" in " ".join(kvrelay("transfers get t-0").split())
    assert kvrelay("transfers list").count("(loan)") == 1


def test_status_says_how_many_requests_meet_their_objectives(admin):
    counts = {"met": 1800, "late_first_token": 100, "wide_token_gap": 40, "refused": 60}
    admin.status.attainments.add(model="m", token_gap_objective={"nanos": 50_000_000}, **counts)
    rows = {" ".join(line.split()) for line in kvrelay("status").splitlines()}
    assert "m none 0.05 s 1,800 (90.0%) 100 40 60" in rows


def test_objectives_are_set_as_durations_and_a_models_name_keeps_its_case(admin):
    kvrelay(
        "policy set first_token_objective=5S token_gap_objective=200ms model_objectives=Qwen=/0"
    )
    policy = admin.requests[-1].policy
    assert (policy.first_token_objective.seconds, policy.token_gap_objective.nanos) == (
        5,
        2 * 10**8,
    )
    assert policy.model_objectives == "Qwen=/0"
