"""What the later turns of a chat cost a model with recurrent layers or windows.

A turn's new tokens are those that it adds to the previous prompt. The toy model checks every state
that it resumes from, so a wrong checkpoint fails these tests as well as a missing one.
"""

from unittest import mock

import pytest

from kvrelay_connector.state.messages import Settled
from kvrelay_core.engine_config import PrefixKeys
from tests.connector.families import BLOCK
from tests.connector.transfers import Transfer, finish, fresh, warm

pytestmark = [pytest.mark.slow, pytest.mark.every_release]

LONG = 5 * BLOCK + 7
KEYS = PrefixKeys([1, 2, 3], [2 * BLOCK, 9 * BLOCK // 2, 5 * BLOCK], LONG)


def computed_alone(engine, prompt, answer_tokens=1):
    name = f"alone {len(engine.computed)}"
    finish(engine, engine.add(name, prompt, answer_tokens))
    return engine.computed[name]


def held_keys(engine):
    return set(engine.link.cached_keys.take_update(complete=True).stored)


@pytest.mark.parametrize("answer_tokens", [3, BLOCK + 3], ids=["short", "past a block"])
@pytest.mark.parametrize(
    "family", ["recurrent", "only recurrent", "window", "chunked", "recurrent and ring"]
)
def test_each_turn_computes_at_most_a_block_more_than_its_new_tokens(engine, family, answer_tokens):
    from tests.connector.stepped import SAMPLED

    p, d = engine(family), engine(family)
    # The first prompt ends on either side of a boundary, with and without its last token.
    for length in (*range(3 * BLOCK - 1, 3 * BLOCK + 3), 3 * BLOCK + 20):
        # A template may give the answer back token for token, or not at all.
        for answer in ([SAMPLED] * answer_tokens, []):
            prompt = fresh(length)
            Transfer(p, d, prompt, answer_tokens=answer_tokens)
            for split, message in [(True, BLOCK), (True, 18), (False, 5), (False, BLOCK)]:
                new = answer + fresh(message)
                prompt = prompt + new
                if split:
                    computed = Transfer(p, d, prompt, answer_tokens=answer_tokens).computed
                else:
                    computed = computed_alone(d, prompt, answer_tokens)
                assert computed <= len(new) + BLOCK, (length, len(answer), split, message)


def test_a_turn_costs_the_decode_engine_what_it_costs_an_engine_that_did_the_prefill(engine):
    p, d, plain = (engine("recurrent") for _ in range(3))
    prompt, message = fresh(LONG), fresh(13)
    assert Transfer(p, d, prompt).computed_on_decode == 1
    computed_alone(plain, prompt)
    assert computed_alone(d, prompt + message) == computed_alone(plain, prompt + message) == 20


def test_a_checkpoint_that_the_prefill_engine_had_cached_travels_too(engine):
    p, d, prompt = engine("recurrent"), engine("recurrent"), fresh(LONG)
    warm(p, prompt)
    transfer = Transfer(p, d, prompt)
    assert p.computed[transfer.id] == 6
    assert [chunk.end_token for chunk in transfer.chunks] == [5 * BLOCK, LONG - 1]
    assert computed_alone(d, prompt + fresh(13)) == 20


def test_a_prompt_of_less_than_a_large_block_is_not_computed_twice(engine):
    p, d = (engine("recurrent", block=2 * BLOCK) for _ in range(2))
    transfer = Transfer(p, d, fresh(2 * BLOCK - 5))
    assert (transfer.computed, transfer.computed_on_decode) == (2 * BLOCK - 5, 1)


def test_both_ends_report_the_prompt_until_its_checkpoint_is_evicted(engine):
    p, d = engine("recurrent"), engine("recurrent")
    transfer = Transfer(p, d, fresh(LONG), keys=KEYS)
    # A prompt that shares only the first key finds no state there.
    assert held_keys(p) == held_keys(d) == {2, 3}

    [checkpoint] = [run for chunk in transfer.chunks[:-1] for run in chunk.blocks[1:]]
    p.pool.evict_blocks(set(checkpoint.block_ids))
    p.link.cached_keys.review(checkpoint.block_ids)
    assert held_keys(p) == set()


@pytest.mark.parametrize("lacking", ["find", "reserve"], ids=["source", "sink"])
def test_an_end_that_knows_no_checkpoints_still_transfers_and_none_is_claimed(engine, lacking):
    """That is how the first release behaves, at either end."""
    p, d, prompt = engine("recurrent"), engine("recurrent"), fresh(LONG)
    checkpoints = (p if lacking == "find" else d).scheduler.connector._scheduler._checkpoints
    with mock.patch.object(checkpoints, lacking, return_value=None):
        assert Transfer(p, d, prompt, keys=KEYS).account == (0, LONG - 1, 0)
    assert held_keys(d) == set()
    assert computed_alone(d, prompt + fresh(13)) == LONG + 13


@pytest.mark.parametrize(("theirs", "ours"), [(BLOCK, 2 * BLOCK), (2 * BLOCK, BLOCK)])
@pytest.mark.parametrize(("length", "shared"), [(4 * BLOCK + 7, True), (LONG, False)])
def test_unequal_blocks_keep_the_checkpoint_only_at_a_shared_boundary(
    start, theirs, ours, length, shared
):
    p, d, prompt = start("recurrent", block=theirs), start("recurrent", block=ours), fresh(length)
    Transfer(p, d, prompt, keys=PrefixKeys([1], [2 * BLOCK], length))
    assert held_keys(d) == ({1} if shared else set())
    assert computed_alone(d, prompt + fresh(13)) == (7 if shared else length) + 13


def test_a_cut_after_the_checkpoint_gives_its_blocks_back(engine):
    p, d, prompt = engine("recurrent"), engine("recurrent"), fresh(LONG)
    assert Transfer(p, d, prompt, cut=5 * BLOCK).account == (0, 0, LONG - 1)
    assert computed_alone(d, prompt + fresh(13)) == 20


def test_each_pipeline_stage_supplies_its_part_of_the_checkpoint(engine):
    p, d, prompt = engine("recurrent", stages=2), engine("recurrent"), fresh(LONG)
    Transfer(p, d, prompt)
    assert computed_alone(d, prompt + fresh(13)) == 20


@pytest.mark.parametrize("second_rank_has_it", [True, False])
def test_a_checkpoint_is_cached_only_once_every_rank_has_it(start, second_rank_has_it):
    from kvrelay_connector.adapter.checkpoints import Checkpoints

    d = start("recurrent")
    checkpoints = Checkpoints(d.pool, d.scheduler.connector._groups, ranks=2)
    request, tokens = d.add("r", LONG), LONG - 1
    checkpoints.reserve(request, tokens)
    checkpoints.settle(Settled("t", "r", tokens, [], has_checkpoint=True))
    assert (d.used_blocks, checkpoints.find(request, tokens)) == (1, None)

    checkpoints.settle(Settled("t", "r", tokens, [], has_checkpoint=second_rank_has_it))
    assert (d.used_blocks, bool(checkpoints.find(request, tokens))) == (0, second_rank_has_it)


def test_a_load_that_takes_the_last_free_block_does_without_a_checkpoint(engine):
    p, d = engine("recurrent"), engine("recurrent")
    others = d.pool.get_new_blocks(d.pool.get_num_free_blocks() - 7)
    d.description.total_blocks -= len(others)
    assert Transfer(p, d, fresh(LONG), answer_tokens=1).bytes_pulled == 2 * (6 * 64 * BLOCK + 96)
