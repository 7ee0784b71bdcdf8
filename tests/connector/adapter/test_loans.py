"""Loans on vLLM's own scheduler. The toy model checks each block and state it resumes from."""

import functools
from unittest import mock

import pytest

from kvrelay.v1 import connector_pb2 as pb
from kvrelay_core.engine_config import PrefixKeys, Ticket
from kvrelay_core.timing import duration
from tests.connector.chains import Chain
from tests.connector.families import BLOCK
from tests.connector.transfers import finish, fresh, warm

pytestmark = [pytest.mark.slow, pytest.mark.every_release]

HISTORY = 5 * BLOCK
FAMILIES = ["full", "window", "only windows", "recurrent", "only recurrent"]
FAMILIES += ["chunked", "ring", "recurrent and ring"]


def keeping_every_point(engine):
    """By default vLLM keeps a window or a state only at the end of a prompt."""
    engine.scheduler.kv_cache_manager.coordinator.retention_interval = None
    return engine


def answered(engine, prompt, answer_tokens, keys=None):
    """Have the engine answer a prompt, and return the conversation so far."""
    request = engine.add(
        f"r{len(engine.computed)}", prompt, answer_tokens, keys and keys.to_params()
    )
    finish(engine, request)
    return list(request.all_token_ids)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_chain_computes_only_what_the_lender_lacks(engine, family):
    d, p, other = (engine(family) for _ in range(3))
    spared = int(family != "full")
    for new in (2, 3, BLOCK, BLOCK + 1, 3 * BLOCK + 7):
        for engines in ((other,), (p, other), (p, d)):
            warm(d, history := fresh(HISTORY))
            chain = Chain(d, *engines, prompt=history + fresh(new))
            assert chain.lent == HISTORY and chain.computed[0] == 1
            assert chain.computed[1] == new - spared * (len(engines) - 1)
            assert sum(chain.computed[2:]) <= (BLOCK if engines[-1] is d else 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_is_lent_with_its_prompt(engine, family):
    d, other = keeping_every_point(engine(family)), engine(family)
    history = answered(d, fresh(2 * BLOCK + 5), 3 * BLOCK)
    chain = Chain(d, other, prompt=history + fresh(9))
    assert (chain.lent, chain.computed) == (HISTORY, [1, 14])


@pytest.mark.parametrize("family", ["full", "window", "recurrent"])
def test_a_miss_or_a_cut_costs_only_time(engine, family):
    d, p, other = (engine(family) for _ in range(3))
    spared = int(family != "full")
    missed = Chain(d, p, other, prompt=fresh(HISTORY + 9))
    assert missed.missed and missed.computed == [1, HISTORY + 9 - spared, 1]

    warm(d, history := fresh(HISTORY))
    cut = Chain(d, p, other, prompt=history + fresh(9), cut=True)
    assert (cut.missed, cut.lent, cut.computed) == (False, 0, missed.computed)


@pytest.mark.parametrize("family", ["full", "recurrent"])
def test_a_loan_leaves_its_sink_a_token_to_sample_from(start, family):
    d, p, other = (start(family) for _ in range(3))
    for extra in (0, 1):
        warm(d, (prompt := fresh(HISTORY + extra))[:HISTORY])
        chain = Chain(d, p, other, prompt=prompt)
        # The lender keeps a state only at the end of its own prompt, which is then too late.
        assert chain.lent in ((HISTORY - BLOCK,) if family == "full" else (0, HISTORY - BLOCK))


@pytest.mark.parametrize(("theirs", "ours"), [(BLOCK, 2 * BLOCK), (2 * BLOCK, BLOCK)])
@pytest.mark.parametrize("family", ["full", "recurrent"])
def test_a_loan_ends_on_a_boundary_of_both_engines(start, family, theirs, ours):
    d, other = start(family, block=theirs), start(family, block=ours)
    length = HISTORY if family == "full" else 4 * BLOCK
    warm(d, history := fresh(length))
    chain = Chain(d, other, prompt=history + fresh(2 * BLOCK + 9))
    assert (chain.lent, chain.computed[1]) == (4 * BLOCK, length - 2 * BLOCK + 9)


def test_a_borrower_pulls_only_what_it_lacks_and_counts_each_part(engine):
    d, p = engine(), engine()
    warm(d, history := fresh(HISTORY))
    warm(p, history[: 2 * BLOCK])
    length = HISTORY + 2 * BLOCK
    keys = PrefixKeys([1], [HISTORY], length, tokens_held=HISTORY + BLOCK + 5)
    chain = Chain(d, p, d, prompt=history + fresh(2 * BLOCK), keys=keys)
    # As found, pulled, computed and wasted. The index claimed a block more than the lender had.
    assert chain.counts == [
        (2 * BLOCK, 3 * BLOCK, 2 * BLOCK, BLOCK),
        (HISTORY, 2 * BLOCK - 1, 1, 0),
    ]


def test_a_client_is_told_that_lent_tokens_were_cached(start):
    d, other = start(), start()
    warm(d, history := fresh(HISTORY))
    chain = Chain(d, other, prompt=history + fresh(9))
    assert other.cached_tokens[chain.answer.request_id] == HISTORY


def test_a_lender_whose_batch_is_full_lends_at_once(engine):
    d = engine(edit=lambda config: setattr(config.scheduler_config, "max_num_seqs", 1))
    warm(d, history := fresh(HISTORY))
    stream = d.add("stream", fresh(5), max_tokens=100)
    d.step()
    d.add("loan", history + fresh(9), params=Ticket("prefill", "t", "l", "s", True).to_params())
    d.step()
    [announced] = d.link.reported("chunk_announced")
    assert (announced.end_token, announced.prompt_tokens) == (HISTORY, HISTORY + 9)
    assert d.scheduler.running == [stream]


@pytest.mark.parametrize("differs", ["cache_salt", "lora_request"])
def test_another_salt_or_adapter_is_lent_nothing(start, differs):
    from vllm.lora.request import LoRARequest

    from tests.connector import stepped

    d = start()
    warm(d, history := fresh(HISTORY))
    other = {"cache_salt": "salt", "lora_request": LoRARequest("adapter", 1, "nowhere")}[differs]
    with mock.patch.object(
        stepped, "Request", functools.partial(stepped.Request, **{differs: other})
    ):
        d.add("loan", history + fresh(9), params=Ticket("prefill", "t", "l", "s", True).to_params())
    d.step()
    assert not d.link.reported("chunk_announced")
    [ended] = d.link.reported("lease_ended")
    assert "no point" in ended.failure.detail


def held_keys(engine):
    return set(engine.link.cached_keys.take_update(complete=True).stored)


def next_conversation(engine, max_age=60):
    engine.link.command(pb.Command(next_conversation={"max_age": duration(max_age)}))
    return engine.link.reported("conversation")[-1]


@pytest.mark.parametrize("family", ["full", "window", "recurrent"])
def test_an_answers_keys_are_held_for_as_long_as_its_blocks(start, family):
    d, keys = keeping_every_point(start(family)), PrefixKeys([1], [2 * BLOCK], 2 * BLOCK + 5)
    answered(d, fresh(2 * BLOCK + 5), 3 * BLOCK, keys)
    d.link.command(pb.Command(answer_keys={"prompt_key": 1, "keys": [7, 8]}))
    assert held_keys(d) >= {7, 8}
    for _ in range(70):
        warm(d, fresh(BLOCK))
    assert held_keys(d) == set()


@pytest.mark.parametrize(
    ("family", "tokens", "prompt_key"),
    [("full", 9, 1), ("full", 99, 2)],
    ids=["too short", "unknown"],
)
def test_the_keys_of_an_answer_that_is_not_cached_are_denied(start, family, tokens, prompt_key):
    d = start(family)
    answered(d, fresh(2 * BLOCK + 5), tokens, PrefixKeys([1], [2 * BLOCK], 2 * BLOCK + 5))
    d.link.cached_keys.take_update()
    d.link.command(pb.Command(answer_keys={"prompt_key": prompt_key, "keys": [7]}))
    assert d.link.cached_keys.take_update().evicted == [7]


@pytest.mark.parametrize("family", ["window", "recurrent"])
def test_an_answer_is_claimed_only_if_vllm_has_kept_a_point_to_resume_from(start, family):
    d, keys = start(family), PrefixKeys([1], [2 * BLOCK], 2 * BLOCK + 5)
    history = answered(d, fresh(2 * BLOCK + 5), 3 * BLOCK, keys)
    d.link.command(pb.Command(answer_keys={"prompt_key": 1, "keys": [7]}))
    claimed = 7 in held_keys(d)
    finish(d, d.add("next", history + fresh(9)))
    assert d.computed["next"] == (14 if claimed else 3 * BLOCK + 14)


def test_conversations_are_given_once_the_latest_first_and_without_their_earlier_turns(
    start, clock
):
    d = start()

    def turn(prompt, key):
        clock.now += 10
        return answered(d, prompt, BLOCK, PrefixKeys([key], [BLOCK], len(prompt)))

    turn(fresh(2 * BLOCK), 1)
    chat, other = turn(fresh(2 * BLOCK), 2), turn(fresh(2 * BLOCK), 3)
    chat = turn(chat + fresh(BLOCK + 5), 4)
    d.link.command(pb.Command(answer_keys={"prompt_key": 4, "keys": [5]}))

    latest = next_conversation(d)
    assert (latest.token_ids, latest.cached_ends) == (chat, [HISTORY])
    assert (latest.keys, latest.key_ends) == ([4, 5], [BLOCK, HISTORY])
    assert next_conversation(d).token_ids == other
    assert not next_conversation(d, max_age=25).token_ids
    assert next_conversation(d).keys == [1]
    assert not next_conversation(d).token_ids


def test_conversations_that_share_only_their_system_prompt_are_all_given(start):
    d, system = start(), fresh(2 * BLOCK)
    for key, question in enumerate((20, 24, BLOCK + 9)):
        answered(d, system + fresh(question), BLOCK, PrefixKeys([key], [BLOCK], 2 * BLOCK))
    assert list(iter(lambda: next_conversation(d).keys[:], [])) == [[2], [1], [0]]


def test_a_conversation_that_is_evicted_is_not_given_and_the_memory_of_them_is_bounded(start):
    d = start(pool=8)
    for key in range(40):
        answered(d, fresh(3 * BLOCK), 2, PrefixKeys([key], [BLOCK], 3 * BLOCK))
    assert len(d.scheduler.connector._scheduler._conversations._by_key) < 12
    given = list(iter(lambda: next_conversation(d).keys[:], []))
    assert given[0] == [39] and len(given) <= 3


def test_a_recurrent_conversation_can_be_resumed_after_its_prompt_and_after_its_answer(start):
    d, keys = keeping_every_point(start("recurrent")), PrefixKeys([1], [2 * BLOCK], 2 * BLOCK + 5)
    answered(d, fresh(2 * BLOCK + 5), 3 * BLOCK, keys)
    assert next_conversation(d).cached_ends == [2 * BLOCK, HISTORY]
