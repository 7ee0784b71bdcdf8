"""A gateway serves the control plane's trials, and no client can start one."""

import json

import pytest

from kvrelay.v1.cluster_pb2 import Pairing, TrialOrder
from kvrelay_core.credentials import API_KEY, ClusterCredentials, Token
from kvrelay_core.timing import duration
from tests.certificates import issue_certificates
from tests.sidecar.fake_engine import MODEL
from tests.sidecar.rig import OPENING, PROMPT, second_rank, until


def order(rig, body=PROMPT, decode="d", timeout=60):
    trial = TrialOrder(id="t", model=MODEL, decode=decode, timeout=duration(timeout))
    trial.request_json = json.dumps(body).encode()
    rig.control.tell("p", trial=trial)


async def run(rig, *args, **options):
    earlier = len(rig.control.got("trial_answer"))
    order(rig, *args, **options)
    return (await until(lambda: rig.control.got("trial_answer")[earlier:]))[0]


async def test_a_trial_passes_every_credential_and_has_a_new_salt_each_time(
    rig, monkeypatch, tmp_path
):
    monkeypatch.setenv(API_KEY, "key")
    rig.credentials = ClusterCredentials(Token("secret"), issue_certificates(tmp_path / "tls"))
    p, d = await rig.start("p", "d")
    for _ in range(2):
        answer = await run(rig, PROMPT | {"cache_salt": "mine", "stream": True})
        assert (answer.id, answer.status, answer.problem) == ("t", 200, "")
        assert json.loads(answer.answer_json)["choices"][0]["text"] == OPENING
    await rig.idle()
    assert [ask.trial_id for ask in rig.control.got("pair")] == ["t", "t"]
    salts = [{seen.body["cache_salt"] for seen in node.engine.seen} for node in (p, d)]
    assert salts[0] == salts[1] and len(salts[0] - {"mine"}) == 2


async def test_a_client_cannot_make_its_request_a_trial(rig):
    p, _ = await rig.start("p", "d")
    named = {"trial_id": "t", "kvrelay": {"trial_id": "t"}}
    headers = {"x-kvrelay-trial-id": "t", "x-request-id": "t"}
    result = await p.post(PROMPT | named | {"kv_transfer_params": named}, headers=headers)
    assert result.text == OPENING
    assert [ask.trial_id for ask in rig.control.got("pair")] == [""]


async def test_a_trial_reaches_the_named_rank_and_only_the_gateways_stream_takes_trials(rig):
    _, d = await rig.start("p", "d")
    await second_rank(rig, d)
    rig.control.change("d/dp1", dp_rank=1)
    rig.control.answer = lambda ask: Pairing(
        request_id=ask.request_id, decode="d/dp1", local_reason="check"
    )
    assert (await run(rig, decode="d/dp1")).status == 200
    assert d.engine.seen[0].headers["x-data-parallel-rank"] == "1"
    offers = {each.instance_id: each.runs_trials for each in rig.control.got("register")}
    assert offers == {"p": True, "d": True, "d/dp1": False}


async def test_a_trial_is_never_answered_by_another_instance(rig):
    _, d, e = await rig.start("p", "d", "e")
    d.engine.fail("cut")
    answer = await run(rig)
    assert (answer.status, answer.problem) == (503, "Instance d cannot take the request.")
    assert not e.engine.seen


@pytest.mark.parametrize(
    ("body", "problem", "said"),
    [([], "The request is not a JSON object.", b""), ({"prompt": "x" * 5000}, "", b"too long")],
)
async def test_a_bad_trial_gets_the_gateways_or_the_engines_error(rig, body, problem, said):
    await rig.start("p", "d")
    answer = await run(rig, body)
    assert (answer.status, answer.problem) == (400, problem)
    assert said in answer.answer_json


async def test_a_trial_ends_at_its_timeout_or_with_its_control_plane(rig):
    _, d = await rig.start("p", "d")
    d.engine.fail("hang")
    assert (await run(rig, timeout=0.05)).status == 504
    await rig.idle()
    order(rig)
    await until(lambda: d.engine.running)
    await rig.lose_control()
    await rig.idle()
    assert d.engine.seen[-1].cancelled
