"""How requests are judged by their model's objectives."""

import pytest

from kvrelay_controlplane.base.policy import Policy
from kvrelay_core.timing import seconds
from tests.controlplane import messages as m
from tests.controlplane.objectives import LOOSE, Paced


def test_each_request_has_one_outcome():
    s = Paced("d0", first_token=3, gap=LOOSE)
    for first_token, token_gap in ((2.9, 0.9), (3.1, 0.9), (3.1, 1.1), (2.9, 1.1)):
        s.ask()
        s.finish(first_token=first_token, token_gap=token_gap)
    assert s.ask(2500) and not s.ask(2500)
    assert s.outcomes() == (1, 2, 1, 1)


def test_an_answer_that_is_not_streamed_is_judged_by_when_its_engine_began_it():
    s = Paced("d0", first_token=3)
    for wait in (2, 4):
        s.ask()
        s.wait(wait)
        s.progress("d0", 0)
        s.wait(20)
        s.finish()
    assert s.outcomes() == (1, 1, 0, 0)


def test_a_client_that_leaves_counts_only_if_its_first_token_was_overdue():
    s = Paced("d0", first_token=3)
    for wait in (1, 4):
        s.ask()
        s.wait(wait)
        s.finish(answered=False)
    s.ask(committed=True)
    s.finish(first_token=1.0)
    assert s.outcomes() == (0, 1, 0, 0)


def test_each_engine_is_told_its_own_models_gap():
    def gaps():
        return [seconds(s.sent("settings", n)[-1].timing.token_gap_objective) for n in ("d0", "d1")]

    s = Paced("d0", gap=0.2, model_objectives="alias=/50ms")
    s.join("d1", "starting")
    assert gaps() == [0.2, 0.2]
    s.say("d1", m.status("d1", models=["other", "alias"]))
    assert gaps() == [0.2, 0.05]
    by_model = {it.model: seconds(it.first_token_objective) for it in s.cluster.view.attainments()}
    assert by_model == {"m": 10, "other": 10}
    s.hear(s.cluster.set_policy(s.now, Policy(model_objectives="m=1/2")))
    assert gaps() == [2, 0]


@pytest.mark.parametrize(("first_token", "more"), [(1, True), (30, False)])
def test_if_long_waits_are_misjudged_the_point_of_refusal_moves(first_token, more):
    def admitted_at_once():
        count = 0
        while s.ask(200):
            count += 1
        for name in s.asked[-count - 1 : -1]:
            s.finish(name, first_token=first_token, tokens=64)
        return count

    s = Paced("d0")
    first, *_, last = (admitted_at_once() for _ in range(6))
    assert (last > first) == more and last != first
