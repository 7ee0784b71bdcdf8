"""`kvrelay check`, against a control plane whose engines are a toy that a test can spoil."""

import json
import random

import grpc
import pytest
from typer.testing import CliRunner

from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1 import types_pb2 as types
from kvrelay_cli.check import trials
from kvrelay_cli.check.answers import Answer, distance
from kvrelay_cli.check.links import Link
from kvrelay_cli.check.prompts import OUTPUT_TOKENS, prompt_lengths
from kvrelay_cli.main import app
from kvrelay_core.credentials import ADMIN_TOKEN
from tests.cli import samples
from tests.cli.commands import kvrelay
from tests.controlplane.messages import ROLE_BY_INITIAL, failure


def instance(id, host="a", dtype="torch.float32", cache="auto", over=("tcp",), block=16, **fields):
    engine = types.Engine(
        fingerprint={"dtype": dtype, "kv_cache_dtype": cache},
        ranks=[types.Rank(address=f"{host}:9000")],
        block_size=block,
        transports=over,
        topology=samples.topology(block),
    )
    return samples.instance(id, role=ROLE_BY_INITIAL[id[0]], engine=engine, **fields)


class Toy:
    """A toy model, whose predictions follow from the whole context plus an error that is set."""

    def __init__(self):
        self.decode_error = 0.0
        """How far off a decode engine is when it runs alone."""
        self.link_error = lambda request: 0.0
        self.context = tuple
        self.spoil = lambda request, outcome: None

    def __call__(self, request, _):
        body = json.loads(request.request_json)
        prompt = body["prompt"]
        if isinstance(prompt, str):
            prompt = list(prompt.encode()[: body["truncate_prompt_tokens"]])
        error = self.decode_error * request.decode.startswith("d")
        error = self.link_error(request) if request.prefill else error
        tokens, tops = [], []
        for _ in range(body["max_tokens"]):
            rng = random.Random(str(self.context(prompt + tokens)))
            likely = rng.sample(range(256), body["logprobs"])
            tops.append({f"token_id:{t}": -1 - 0.5 * n - error for n, t in enumerate(likely)})
            tokens.append(likely[0])
        choice = {"prompt_token_ids": prompt, "token_ids": tokens}
        choice["logprobs"] = {"top_logprobs": tops}
        outcome = pb.RunTrialResponse(
            status=200, answer_json=json.dumps({"choices": [choice]}).encode()
        )
        if request.prefill:
            size = {"prompt_tokens": len(prompt), "tokens_pulled": len(prompt)}
            outcome.transfer.CopyFrom(samples.transfer(**size))
        self.spoil(request, outcome)
        return outcome


@pytest.fixture
def toy(admin):
    admin.instances = [instance("p0"), instance("d0")]
    admin.run_trial = Toy()
    return admin.run_trial


def check(*options, expect=0):
    """The report, and what was said on stderr."""
    result = CliRunner().invoke(app, ["check", "--prompt-tokens=200", *options])
    assert result.exit_code == expect, result.output
    return json.loads(result.stdout) if "--json" in options else result.stdout, result.stderr


def links(*options, expect=0):
    report, _ = check("--json", *options, expect=expect)
    return [(each["prefill"], each["decode"], each["pairs"]) for each in report["links"]]


def finding(expect):
    report, complaint = check("--json", expect=expect)
    (link,) = report["links"]
    assert report["sound"] == (not expect) == ("p0 → d0" not in complaint)
    return link


# Verdicts.


def test_a_sound_link_is_shown_with_its_figures(admin, toy):
    heading, row = check()[0].splitlines()
    assert heading.split()[-5:] == ["VERDICT", "DISTANCE", "TOLERANCE", "BANDWIDTH", "EXPOSED"]
    # 5 GB in the 1.85 s for which the sample's layers were on the wire.
    assert " ".join(row.split()) == "p0 → d0 m tcp, one host 1 sound 0 0.002 2.7 GB/s 1.00 s"
    asked = [r for r in admin.requests if isinstance(r, pb.RunTrialRequest) and r.prefill]
    assert [request.checksum for request in asked] == [True, True, True, False]
    assert not any(isinstance(request, pb.UpdatePolicyRequest) for request in admin.requests)


@pytest.mark.parametrize(
    ("precision", "harmless", "wrong"),
    [
        ({}, 0.001, 0.01),
        ({"dtype": "torch.bfloat16"}, 0.05, 0.3),
        ({"dtype": "torch.bfloat16", "cache": "fp8_e4m3"}, 0.12, 0.4),
    ],
)
def test_the_least_tolerance_follows_the_precision(admin, toy, precision, harmless, wrong):
    admin.instances = [instance("p0", **precision), instance("d0", **precision)]
    toy.link_error = lambda _: harmless
    assert finding(0)["distance"] == pytest.approx(harmless)
    toy.link_error = lambda _: wrong
    link = finding(8)
    assert link["verdict"] == "unsound" and "its checksums held" in link["detail"]


def test_the_tolerance_grows_with_the_engines_own_noise(toy):
    toy.decode_error, toy.link_error = 0.05, lambda _: -0.1
    assert finding(0)["noise"] == pytest.approx(0.05)
    toy.link_error = lambda _: -0.5
    finding(8)


def test_a_fault_that_checksums_hide_is_found(toy):
    toy.link_error = lambda request: 0.0 if request.checksum else 1.0
    assert "checksums" not in finding(8)["detail"]


def test_a_model_that_ignores_its_context_proves_nothing(toy):
    toy.context = lambda tokens: tokens[-1]
    assert "wrong KV would have passed too" in finding(6)["detail"]


def test_engines_that_disagree_by_themselves_prove_nothing(toy):
    toy.decode_error = 5.0
    assert "the two engines' own answers differ by 5" in finding(6)["detail"]


def ended(reason):
    state = types.TRANSFER_STATE_RECOMPUTED
    return lambda outcome: outcome.transfer.MergeFrom(
        pb.Transfer(state=state, failure=failure(reason))
    )


@pytest.mark.parametrize(
    ("spoil", "code", "says"),
    [
        (ended("checksum_mismatch"), 8, "failed: checksum_mismatch"),
        (ended("link_failed"), 8, "failed: link_failed"),
        (ended("prefill_lost"), 6, "failed: prefill_lost"),
        (lambda o: o.ClearField("transfer"), 6, "no transfer took place"),
        (lambda o: setattr(o.transfer, "tokens_pulled", 2), 6, "pulled 2 of 34 tokens"),
        (lambda o: o.MergeFrom(pb.RunTrialResponse(status=400, answer_json=b"nan")), 8, "400: nan"),
        (lambda o: setattr(o, "answer_json", b"{}"), 8, "its answer cannot be read"),
        (lambda o: o.MergeFrom(pb.RunTrialResponse(status=504, problem="Late.")), 6, "Late."),
    ],
)
def test_a_right_answer_is_not_enough(toy, spoil, code, says):
    toy.spoil = lambda request, outcome: request.prefill and spoil(outcome)
    assert says in finding(code)["detail"]


def test_an_engine_that_fails_alone_is_quoted_as_text(toy):
    refusal = pb.RunTrialResponse(status=400, answer_json=b"max_logprobs\x1b[2J")
    toy.spoil = lambda _, outcome: outcome.CopyFrom(refusal)
    assert "p0 failed a prompt on its own: status 400: max_logprobs\\x1b" in check(expect=6)[0]


def test_a_full_pool_is_asked_again_for_a_while(toy, monkeypatch):
    monkeypatch.setattr(trials, "BUSY_PAUSE_SECONDS", 0)
    full = pb.RunTrialResponse(status=429, problem="No room.")
    refusals = [full] * 3
    toy.spoil = lambda _, outcome: refusals and outcome.CopyFrom(refusals.pop())
    finding(0)
    refusals += [full] * trials.BUSY_RETRIES
    assert "No room." in finding(6)["detail"]


def test_only_the_faulty_link_is_named(admin, toy):
    admin.instances += [instance("d1")]
    toy.link_error = lambda request: float(request.decode == "d1")
    assert check("--all-pairs", expect=8)[1] == "kvrelay: unsound: p0 → d1\n"


# Which links.


def test_one_link_stands_for_those_that_are_equivalent(admin, toy):
    nixl = {"over": ("nixl", "tcp")}
    admin.instances = [
        *(instance("p0", **nixl), instance("p1", **nixl), instance("d0"), instance("d1")),
        *(instance("d2", host="b"), instance("d3", **nixl)),
        *(instance("b0", model="other"), instance("b1", model="other")),
    ]
    assert links() == [("p0", "d0", 4), ("p0", "d2", 2), ("p0", "d3", 2), ("b0", "b1", 2)]
    assert len(links("--all-pairs")) == 10
    assert links("--from=p1", "--to=d1") == [("p1", "d1", 1)]
    assert links("--from=d0", "--to=p1") == [("d0", "p1", 1)]
    assert links("--to=d2", "--all-pairs") == [("p0", "d2", 1), ("p1", "d2", 1)]


def test_instances_that_are_left_out_are_listed(admin, toy):
    admin.instances += [
        instance("d1", state=types.INSTANCE_STATE_DRAINED, detail="an operator drained it"),
        samples.instance("d2", state=types.INSTANCE_STATE_STARTING),
        samples.instance("f0", role=types.ROLE_FFN),
        instance("d3", model="lonely"),
    ]
    assert check()[0].splitlines()[3:] == [
        "d1 was not checked: it is drained (an operator drained it)",
        "d2 was not checked: it is starting",
        "d3 was not checked: it has no ready partner that serves lonely",
    ]
    report, complaint = check("--to=d1", expect=6)
    assert report.startswith("d1 was not checked: it is drained")
    assert "there is no link to check" in complaint


def test_an_instance_that_fits_nobody_fails_the_check(admin, toy):
    admin.instances += [instance("d1", dtype="torch.bfloat16")]
    report, complaint = check(expect=6)
    assert "d1 was not checked: it cannot be paired with p0: dtype differs" in report
    assert complaint == "kvrelay: no partner fits d1\n"
    admin.instances += [instance("p1", dtype="torch.bfloat16")]
    assert links() == [("p0", "d0", 1), ("p1", "d1", 1)]


def test_an_empty_cluster_is_not_sound(admin):
    admin.instances = []
    assert check("--json", expect=6)[0] == {"sound": False, "links": [], "unchecked": []}


def test_bad_names_and_credentials_have_their_exit_codes(admin, toy, monkeypatch):
    assert "there is no p9" in kvrelay("check --from p9", expect=4)
    assert "the same instance" in kvrelay("check --from p0 --to p0", expect=2)
    admin.token = "sesame"
    assert ADMIN_TOKEN in kvrelay("check", expect=5)
    monkeypatch.setenv(ADMIN_TOKEN, "sesame")
    check()


def test_older_or_absent_parts_are_named(admin, toy):
    admin.run_trial = None
    assert "the control plane is too old" in kvrelay("check", expect=1)
    admin.run_trial = lambda _, call: call.abort(grpc.StatusCode.FAILED_PRECONDITION, "too old")
    assert finding(6)["detail"] == "too old"
    admin.run_trial = lambda _, call: call.abort(grpc.StatusCode.UNAVAILABLE, "gone")
    assert "no answer from a control plane" in kvrelay("check", expect=3)


# Prompts and distances.


@pytest.mark.parametrize(
    ("block", "window", "limit", "lengths"),
    [
        (16, 0, 0, [34, 656, 2000]),
        (16, 4096, 8192, [34, 1360, 4112]),
        (1088, 0, 32768, [2178, 2722]),
        (128, 0, 512, [258, 384, 512 - OUTPUT_TOKENS]),
        (128, 0, 200, [200 - OUTPUT_TOKENS]),
    ],
)
def test_prompts_outgrow_blocks_and_windows_within_the_engines_limit(block, window, limit, lengths):
    prefill, decode = instance("p0", max_model_len=limit), instance("d0", block=block)
    decode.engine.topology.formats.add(window=window)
    assert prompt_lengths(Link(prefill, decode, "tcp", same_host=True), 2000) == lengths


def test_a_near_tie_adds_no_distance_and_ends_the_comparison():
    ours = Answer([], [1, 5], [{"1": -1.0, "2": -1.01, "3": -4.0}, {"5": -0.1}])
    theirs = Answer([], [2, 6], [{"2": -1.0, "1": -1.01, "4": -4.0}, {"6": -0.1, "5": -9.0}])
    assert distance(ours, theirs) == pytest.approx(0.005)


def test_a_likely_token_that_the_other_answer_lacks_counts():
    ours = Answer([], [1], [{"1": -1.0, "2": -3.0}])
    theirs = Answer([], [3], [{"3": -1.0, "2": -3.0}])
    assert distance(ours, theirs) == distance(theirs, ours) == pytest.approx(4 / 3)
