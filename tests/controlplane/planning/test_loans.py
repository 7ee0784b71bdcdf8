"""Which plans begin with a loan. The cases are clear-cut, so that no weight decides them."""

import pytest

from kvrelay.v1.admin_pb2 import STRATEGY_LEAST_LOADED
from kvrelay.v1.cluster_pb2 import RequestFinished
from kvrelay.v1.connector_pb2 import Holdings
from kvrelay_controlplane.fleet.instance import Hold
from tests.controlplane import messages as m
from tests.controlplane.lending import HISTORY, TURN, Lending
from tests.controlplane.scenario import tokens_cached


def streaming(*names, **policy):
    """d0 holds the history, and has streams that a long prefill would stall."""
    s = Lending(*names, **policy)
    keep_busy(s)
    s.holds("d0")
    return s


def keep_busy(s):
    others = [name for name in s.beating if name != "d0"]
    for number in range(4):
        s.say("g", m.ask(f"stream{number}", 10, avoid=others))


def test_a_long_tool_result_goes_through_prefill_which_borrows_the_history():
    s = streaming("p0", "d0")
    assert s.ask() == ["g: r1 on d0, t1 lent by d0 under l1, t2 from p0 under l2"]
    loan, transfer = s.sources()
    assert (loan.alignment, loan.load_transfer_id) == (m.BLOCK, "")
    assert (transfer.cached_only, transfer.load_transfer_id) == (False, loan.transfer_id)
    assert s.sent("pairing", "g")[-1].tokens_held == HISTORY


def test_a_conversation_comes_back_to_prefill_after_many_small_turns():
    s = streaming("p0", "d0")
    s.holds("p0", 8 * m.BLOCK)
    for turn in range(1, 15):
        s.ask(f"small{turn}", HISTORY + turn * m.BLOCK)
        assert s.chain() == "d0"
        s.say("g", m.done(f"small{turn}"))
        s.holds("d0", HISTORY + turn * m.BLOCK)
    s.ask(tokens=TURN + 14 * m.BLOCK)
    assert s.chain() == "(d0) p0 d0"


def test_nothing_is_borrowed_by_an_engine_that_has_as_much():
    s = streaming("p0", "d0")
    s.holds("p0")
    s.ask()
    assert s.chain() == "p0 d0"


@pytest.mark.parametrize("holder", ["d1", "p1"])
def test_a_draining_instance_of_any_role_lends(holder):
    s = Lending("p0", "d0", holder)
    s.holds(holder)
    s.decide(holder, hold=Hold.DRAIN)
    s.ask(tokens=HISTORY + 50)
    assert s.chain() == f"({holder}) d0"


def test_the_engine_that_holds_most_lends():
    s = Lending("d0", "d1", "d2")
    for name, tokens in (("d1", HISTORY // 4), ("d2", HISTORY)):
        s.holds(name, tokens)
        s.decide(name, hold=Hold.DRAIN)
    s.ask()
    assert s.chain() == "(d2) d0"


def test_an_engine_that_has_only_been_sent_the_prompt_is_no_lender():
    s = Lending("d0", "d1")
    s.ask("first", avoid=["d1"])
    s.decide("d0", hold=Hold.DRAIN)
    assert tokens_cached(s.cluster, "d0", m.prefix(1, TURN)) == TURN
    s.ask()
    assert (s.chain(), s.sent("pairing", "g")[-1].tokens_held) == ("d1", 0)


def drained_holder(lender=(), borrower=(), **policy):
    s = Lending(**policy)
    s.join("d0", **dict(borrower))
    s.join("d1", **dict(lender))
    s.holds("d1")
    s.decide("d1", hold=Hold.DRAIN)
    return s


@pytest.mark.parametrize(
    "cluster, asked, chain",
    [
        ({}, {}, "(d1) d0"),
        ({"share_caches": False}, {}, "d0"),
        ({"strategy": STRATEGY_LEAST_LOADED}, {}, "d0"),
        ({"lender": {"features": []}}, {}, "d0"),
        ({"borrower": {"features": []}}, {}, "d0"),
        ({"lender": {"dtype": "f16"}}, {}, "d0"),
        ({}, {"lost_engines": 1}, "d0"),
        ({}, {"local_reason": "multimodal"}, "d0"),
        ({}, {"avoid": ["d1"]}, "d0"),
        ({"borrower": {"models": ["m", "lora"]}}, {"model": "lora"}, "d0"),
        (
            {"lender": {"models": ["m", "lora"]}, "borrower": {"models": ["m", "lora"]}},
            {"model": "lora"},
            "(d1) d0",
        ),
    ],
    ids=str,
)
def test_what_rules_a_loan_out(cluster, asked, chain):
    s = drained_holder(**cluster)
    s.ask(**asked)
    assert s.chain() == chain
    assert s.sent("pairing", "g")[-1].tokens_held == HISTORY, "waste is counted all the same"


def test_a_released_gateway_gets_no_chain():
    s = drained_holder()
    register = m.register("g1")
    register.protocol_version = 1
    s.hear(s.cluster.join(s.now, register))
    s.ask(gateway="g1")
    assert s.chain("g1") == "d0"


def test_a_lender_claims_the_whole_prompt_until_it_has_said_how_much_it_holds():
    s = drained_holder()
    s.ask()
    (loan,) = s.sources()
    s.say("d0", m.waiting(loan, TURN))
    assert s.claimed("d1") == TURN
    s.say("d1", m.lent(loan, HISTORY + m.BLOCK, TURN))
    assert s.claimed("d1") == HISTORY + m.BLOCK


@pytest.mark.parametrize("room, chain", [(TURN, "(p0) d0"), (TURN - m.BLOCK, "d0")])
def test_an_engine_lends_only_if_it_has_room_to_pin_the_whole_prompt(room, chain):
    s = Lending("d0", min_remote_tokens=2 * TURN)
    s.join("p0", blocks=room // m.BLOCK + 1)
    s.holds("p0")
    s.say("g", m.ask("one block", 10, avoid=["d0"]))
    s.ask()
    assert s.chain() == chain


def test_a_lender_that_also_answers_claims_its_blocks_once():
    s = streaming("p0", "d0")
    before = s.claimed("d0")
    s.ask()
    s.say("d0", m.lent(s.sources()[0], HISTORY, TURN))
    assert s.claimed("d0") - before <= TURN + m.BLOCK


@pytest.mark.parametrize(
    "features, answered, counts", [(None, True, 1), ([], True, 0), (None, False, 0)]
)
def test_an_answer_counts_as_cached_on_the_engine_that_wrote_it(features, answered, counts):
    s = Lending()
    s.join("d0", **{} if features is None else {"features": features})
    s.ask(tokens=HISTORY)
    prompt, whole = m.prefix(1, HISTORY), m.prefix(1, HISTORY + 2 * m.BLOCK)
    s.say("g", RequestFinished(request_id="r1", answered=answered, answer_keys=whole.keys[-2:]))

    assert tokens_cached(s.cluster, "d0", whole) == counts * whole.end_tokens[-1]
    told = [(each.prompt_key, each.keys) for each in s.commands("answer_keys", "d0")]
    assert told == [(prompt.keys[-1], whole.keys[-2:])] * counts
    s.say("d0", m.cache(2, evicted=whole))
    assert not tokens_cached(s.cluster, "d0", whole)


def test_a_released_engine_does_not_look_cheaper_for_saying_nothing_of_its_cache():
    s = Lending("p0", "d0")
    s.join("d1", features=[])
    s.say("d0", Holdings(usage={"free_blocks": 2000}, idle_seconds=[10] * 16))
    for number in range(20):
        s.say("g", m.ask(f"r{number}", prefix=m.prefix(number + 2)))
    assert s.load()["d0"] == s.load()["d1"]
