import json
import socket

import pytest

from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1 import types_pb2 as types
from kvrelay_cli.admin import Exit
from kvrelay_core.credentials import TLS_FILES
from tests.certificates import issue_certificates
from tests.cli import samples
from tests.cli.commands import kvrelay
from tests.cli.fakes import serving


@pytest.fixture
def nobody():
    """An address that is ours, and refuses connections."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{sock.getsockname()[1]}"


def as_json(line):
    return json.loads(kvrelay(f"{line} --json"))


def test_json_has_every_field_even_at_its_default(admin):
    assert as_json("instances get decode-0") == {
        "id": "decode-0",
        "role": "decode",
        "state": "ready",
        "detail": "",
        "model": "m",
        "url": "",
        "engine_pid": 0,
        "pinned_blocks": 0,
        "active_requests": 0,
        "free_blocks": 0,
        "engine": None,
        "role_source": "unspecified",
        "max_model_len": 0,
        "resting": False,
        "step_times": None,
    }


def test_json_has_numbers_words_and_nulls_at_every_depth(admin):
    admin.transfers[0].attempts[1].chunks[0].layer_pulled_ms[0] = 0.1
    transfer = as_json("transfers get t-0")
    assert transfer["bytes_pulled"] == 5_000_000_000
    assert transfer["failure"] is None
    assert transfer["attempts"][0]["failure"]["reason"] == "prefill_lost"
    assert transfer["attempts"][1]["chunks"][0]["layer_pulled_ms"] == [0.1, 2200]


def test_status(admin):
    admin.status.uptime.FromSeconds(90)
    admin.status.finished_transfers["completed"] = 2**40
    admin.status.blocked_pairs.add(prefill="p", decode="d", detail="dtype differs")
    status = as_json("status")
    assert (status["leader"], status["uptime"]) == ("leader:7070", "90s")
    assert status["finished_transfers"] == {"completed": 2**40}
    assert "dtype differs" in kvrelay("status")


def test_a_list_has_every_page_or_stops_at_its_limit(admin):
    assert [i["id"] for i in as_json("instances list")] == [f"decode-{i}" for i in range(5)]
    assert len(as_json("transfers list")) == 3
    admin.requests.clear()
    assert len(as_json("instances list --limit 2")) == 2
    assert len(admin.requests) == 1
    admin.transfers.clear()
    assert as_json("transfers list") == []


def test_a_narrow_terminal_never_cuts_an_id(admin):
    admin.transfers = [samples.transfer("f" * 100)]
    assert "f" * 100 in kvrelay("transfers list")


def test_filters_reach_the_control_plane(admin):
    kvrelay("instances list --role both --state drained --model m")
    assert admin.requests[-1].filter == pb.InstanceFilter(
        role=types.ROLE_BOTH, state=types.INSTANCE_STATE_DRAINED, model="m"
    )
    kvrelay("transfers list --state pulling --instance i --model m --request-id r --live")
    assert admin.requests[-1].filter == pb.TransferFilter(
        state=types.TRANSFER_STATE_PULLING, instance="i", model="m", request_id="r", live=True
    )


def test_a_watch_prints_one_object_a_line(admin):
    changes = [json.loads(line) for line in kvrelay("instances watch --json").splitlines()]
    assert [change["removed"] for change in changes] == [False] * 5 + [True]
    lines = kvrelay("transfers watch --json").splitlines()
    assert [json.loads(line)["id"] for line in lines] == ["t-0", "t-1", "t-2"]
    assert "decode-0  left the cluster" in kvrelay("instances watch")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("instances drain decode-1", "decode-1  decode  draining"),
        ("instances evict decode-1", "decode-1  decode  evicted"),
        ("instances resume decode-1", "decode-1  decode  ready"),
        ("instances set-role decode-1 prefill", "decode-1  prefill  drained"),
        ("transfers cancel t-1", "t-1  cancelled  prefill-1 → decode-0"),
    ],
)
def test_a_change_prints_its_result(admin, line, said):
    admin.instances[1].state = types.INSTANCE_STATE_DRAINED
    admin.transfers[1].state = types.TRANSFER_STATE_PULLING
    assert kvrelay(line) == f"{said}\n"


def test_drain_waits_until_drained(admin):
    admin.states_after_drain = [types.INSTANCE_STATE_DRAINING, types.INSTANCE_STATE_DRAINED]
    assert as_json("instances drain decode-0 --wait")["state"] == "drained"


def test_drain_stops_waiting_for_an_instance_that_was_resumed(admin):
    admin.states_after_drain = [types.INSTANCE_STATE_READY]
    assert "no longer draining" in kvrelay("instances drain decode-0 --wait", Exit.WRONG_STATE)


def test_policy_set_sends_exactly_the_named_fields(admin):
    policy = as_json(
        "policy set overlap=none stall-timeout=1500ms min_remote_tokens=0 checksum=true"
    )
    paths = admin.requests[-1].update_mask.paths
    assert paths == ["overlap", "stall_timeout", "min_remote_tokens", "checksum"]
    assert [policy[path] for path in paths] == ["none", "1.500s", 0, True]


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("policy set speed=1", Exit.INVALID, "no 'speed'"),
        ("policy set overlap=all", Exit.INVALID, "layer, chunk, none"),
        ("policy set checksum", Exit.INVALID, "true or false"),
        ("policy set max_queued=4294967296", Exit.INVALID, "whole number"),
        ("policy set queue_timeout=nan", Exit.INVALID, "a duration"),
        ("instances set-role decode-0 boss", Exit.INVALID, "'boss'"),
        ("status --control 7070", Exit.INVALID, "HOST:PORT"),
        ("instances get nobody", Exit.NOT_FOUND, "there is no nobody"),
        ("transfers cancel t-0", Exit.WRONG_STATE, "already over"),
        ("instances drain decode-0 --wait --timeout 0", Exit.TIMED_OUT, "has not drained"),
    ],
)
def test_a_failure_has_its_code_and_its_cause(admin, line, code, said):
    assert said in kvrelay(line, code)


def test_the_first_control_plane_that_answers_is_used(admin, nobody):
    assert nobody in kvrelay(f"status --control {nobody}", Exit.UNREACHABLE)
    for control in (f"{nobody},{admin.address}", f"{admin.address},{nobody}"):
        assert as_json(f"status --control {control}")["leader"] == "leader:7070"


def test_the_admin_token_comes_from_the_environment(admin, monkeypatch):
    admin.token = "sesame"
    assert "KVRELAY_ADMIN_TOKEN" in kvrelay("status", Exit.REFUSED)
    monkeypatch.setenv("KVRELAY_ADMIN_TOKEN", "sesame")
    assert "leader:7070" in kvrelay("status")


def test_a_certificate_comes_from_the_environment(tmp_path, monkeypatch):
    tls = issue_certificates(tmp_path)
    with serving(tls.grpc_server()) as admin:
        kvrelay(f"status --control {admin.address}", Exit.UNREACHABLE)
        for name, path in zip(TLS_FILES, (tls.cert, tls.key, tls.ca), strict=True):
            monkeypatch.setenv(name, str(path))
        assert "leader:7070" in kvrelay(f"status --control {admin.address}")


@pytest.mark.parametrize(
    "line", ["instances list", "instances get decode-0", "instances watch", "transfers get t-0"]
)
def test_text_from_the_cluster_stays_text(admin, line):
    admin.instances[0].detail = admin.transfers[0].request_id = "[red]:bug:\x1b[2J\n[/]"
    printed = kvrelay(line)
    assert r"[red]:bug:\x1b[2J\n[/]" in printed
    assert "\x1b" not in printed


def test_transfers_get_says_why_a_request_was_slow(admin):
    printed = kvrelay("transfers get t-0 --layers")
    for fact in (
        "250 ms queued",
        "1.00 s exposed",
        "prefill_lost: prefill-0 fell silent",
        "least loaded",
        "compute 0-512",
        "PULLED AT (ms)",
    ):
        assert fact in printed
    assert max(map(len, printed.splitlines())) <= 80


def test_the_shell_completes_commands_and_words(monkeypatch):
    monkeypatch.setenv("_KVRELAY_COMPLETE", "complete_bash")
    for words, offered in (("ins", "instances"), ("instances set-role x pre", "prefill")):
        monkeypatch.setenv("COMP_WORDS", f"kvrelay {words}")
        monkeypatch.setenv("COMP_CWORD", str(len(words.split())))
        assert kvrelay("").split() == [offered]
