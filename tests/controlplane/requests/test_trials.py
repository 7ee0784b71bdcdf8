"""A trial runs where the operator said or not at all, and changes nothing for other requests."""

import asyncio

import pytest
from grpc import StatusCode

from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import TrialAnswer
from kvrelay_controlplane.base.effects import TrialFinished
from kvrelay_controlplane.fleet.instance import Hold
from kvrelay_controlplane.requests import trials
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario
from tests.controlplane.wire import code_of


def registration(name, *state, **fields):
    register = m.register(name, *state, **fields)
    register.runs_trials = True
    return register


def scenario(*names, **policy):
    """Only the gateway g runs trials."""
    s = Scenario(*(names or ("p0", "p1", "d0", "d1")), **policy)
    s.hear(s.cluster.join(s.now, registration("g")))
    s.beating.append("g")
    return s


def request(prefill="p1", decode="d1", **fields):
    return pb.RunTrialRequest(prefill=prefill, decode=decode, **{"request_json": b"{}"} | fields)


def start(s, *ends, **fields):
    trial_id, effects = s.cluster.start_trial(s.now, request(*ends, **fields))
    s.hear(effects)
    return trial_id


def outcomes(s):
    return [effect.outcome for effect in s.effects if isinstance(effect, TrialFinished)]


def test_a_trial_gets_the_named_pair_and_checksums_for_itself_alone():
    s = scenario(min_remote_tokens=5000)
    trial_id = start(s, checksum=True)
    (order,) = s.sent("trial", "g")
    assert (order.id, order.model, order.decode, order.request_json) == (trial_id, "m", "d1", b"{}")
    leg = s.pulling(trial_id=trial_id)
    assert (leg.prefill, s.record(leg).decode) == ("p1", "d1")
    other = s.pulling("r2", tokens=6000)
    orders = [order for name in ("d0", "d1") for order in s.commands("pull_order", name)]
    checksums = {order.transfer_id: order.checksum for order in orders}
    assert checksums == {leg.transfer_id: True, other.transfer_id: False}


@pytest.mark.parametrize("answer_first", [True, False])
def test_the_outcome_has_the_answer_and_the_final_record(answer_first):
    s = scenario()
    trial_id = start(s)
    leg = s.pulling(trial_id=trial_id)
    answer = TrialAnswer(id=trial_id, status=200, answer_json=b"[]")
    steps = [lambda: s.say("g", answer), lambda: s.complete(leg)]
    for step in steps if answer_first else reversed(steps):
        assert not outcomes(s)
        step()
    (outcome,) = outcomes(s)
    assert (outcome.status, outcome.answer_json) == (200, b"[]")
    assert outcome.transfer.state == types.TRANSFER_STATE_COMPLETED
    assert len(outcome.transfer.attempts[0].chunks) == 2


def test_a_trial_on_one_engine_can_use_a_prefill_instance():
    s = scenario()
    trial_id = start(s, "", "p1")
    assert s.say("g", m.ask("r1", trial_id=trial_id)) == ["g: r1 on p1 alone (check)"]
    s.say("g", m.done("r1"), TrialAnswer(id=trial_id, status=200))
    assert not outcomes(s)[0].HasField("transfer")


def test_a_failed_trial_is_not_retried_and_leaves_its_link_in_use():
    s = scenario(link_failure_threshold=1)
    leg = s.pulling(trial_id=start(s))
    s.say("d1", m.pull_failed(leg, "checksum_mismatch"), m.loaded(leg, 0, recomputed=1000))
    assert s.state(leg) == "recomputed (checksum_mismatch)"
    assert len(s.record(leg).attempts) == 1
    assert s.cluster.view.links_down == 0


def test_a_link_that_is_out_of_use_can_be_tried_and_stays_out_of_use():
    s = scenario("p1", "d1", link_failure_threshold=1)
    s.say("d1", m.pull_failed(s.pulling("r0")))
    leg = s.pulling(trial_id=start(s))
    s.complete(leg)
    assert (s.state(leg), s.cluster.view.links_down) == ("completed", 1)


def test_a_trial_does_not_fail_over_to_another_decode_instance():
    s = scenario()
    trial_id = start(s)
    leg = s.pulling(trial_id=trial_id)
    lines = s.say("g", m.ask("r1", trial_id=trial_id, avoid=["d1"]))
    assert lines[-1] == "g: r1 refused (unavailable)"
    assert (s.state(leg), s.load()) == ("failed (decode_lost)", {})


def test_a_trial_with_no_room_is_refused_and_holds_nobody_up():
    s = scenario("p1", "d1")
    s.pair("big", tokens=95 * m.BLOCK)
    assert s.say("g", m.ask("r1", trial_id=start(s))) == ["g: r1 refused (overloaded)"]
    assert s.pair("small", tokens=300).prefill == "p1"


def test_only_the_gateway_that_was_ordered_can_use_a_trial():
    s = scenario()
    trial_id = start(s)
    assert s.say("g", m.ask("r1", trial_id="guess")) == ["g: r1 refused (unavailable)"]
    assert s.say("d0", m.ask("r2", trial_id=trial_id)) == ["d0: r2 refused (unavailable)"]
    s.say("d0", TrialAnswer(id=trial_id, status=200))
    assert not outcomes(s)


def test_a_trial_ends_when_its_gateway_leaves_or_never_answers():
    s = scenario()
    start(s)
    s.wait(trials.TRIAL_SECONDS + 10)
    start(s)
    s.leave("g")
    assert [(outcome.status, outcome.problem) for outcome in outcomes(s)] == [
        (502, "The gateway g gave no answer in time."),
        (502, "The gateway g lost touch with the control plane."),
    ]


def test_a_data_parallel_rank_is_tried_through_its_own_sidecar():
    s = scenario("p1", "d1/dp1")
    s.hear(s.cluster.join(s.now, registration("d1")))
    start(s, "p1", "d1/dp1")
    assert [order.decode for order in s.sent("trial", "d1")] == ["d1/dp1"]


@pytest.mark.parametrize(
    ("ends", "says"),
    [
        (("p1", "d0"), "d0 is drain"),
        (("g", "d1"), "g is starting"),
        (("p1", "d2"), "p1 and d2 cannot be paired: dtype differs"),
        (("p1", "d3"), "cannot be paired: they serve m and other"),
    ],
)
def test_a_trial_needs_ready_instances_that_fit(ends, says):
    s = scenario()
    s.decide("d0", hold=Hold.DRAIN)
    s.join("d2", dtype="bf16")
    s.join("d3", models=("other",))
    with pytest.raises(trials.TrialRefused, match=says):
        start(s, *ends)


def test_released_sidecars_alone_cannot_run_a_trial():
    with pytest.raises(trials.TrialRefused, match="every sidecar is too old"):
        start(Scenario("p1", "d1"))


def test_the_number_of_trials_is_bounded():
    s = scenario()
    for _ in range(trials.MAX_TRIALS):
        start(s)
    with pytest.raises(trials.TooManyTrials):
        start(s)


@pytest.mark.parametrize(
    ("card", "length"),
    [('{"max_model_len": 512}', 512), ('{"max_model_len": -1}', 0), ("{}", 0), ("", 0)],
)
def test_an_instance_shows_its_engines_limit(card, length):
    s, status = scenario(), m.status("d0")
    status.models[0].card_json = card
    s.say("d0", status)
    assert s.cluster.view.instance("d0").max_model_len == length


async def test_the_call_waits_for_the_gateways_answer(plane):
    gateway = await plane.open(registration("g"))
    await gateway.say()
    call = plane.admin.RunTrial(request("", "d0"))
    order = await asyncio.wait_for(gateway.hear("trial"), 30)
    await gateway.say(TrialAnswer(id=order.id, status=200, answer_json=b"[]"))
    assert await call == pb.RunTrialResponse(status=200, answer_json=b"[]")


async def test_each_refusal_has_its_code(plane):
    too_long = bytes(trials.MAX_REQUEST_BYTES + 1)
    for refused, code in (
        (request("d0", "d0"), StatusCode.INVALID_ARGUMENT),
        (request("p0", ""), StatusCode.INVALID_ARGUMENT),
        (request("p0", "d0", request_json=too_long), StatusCode.INVALID_ARGUMENT),
        (request("p9", "d0"), StatusCode.NOT_FOUND),
        (request("p0", "d0"), StatusCode.FAILED_PRECONDITION),
    ):
        assert await code_of(plane.admin.RunTrial(refused)) is code
