"""Whole transfers between two stepped engines, for each family of models.

The toy model fails the test if any token reads a wrong byte, so these assert what moved.
"""

import pytest

from tests.connector.families import BLOCK, WINDOW
from tests.connector.transfers import Transfer, finish, fresh, warm

pytestmark = [pytest.mark.slow, pytest.mark.every_release]

REWINDING = ["full", "mla", "fp8", "sparse"]
ONE_WAY = ["window", "only windows", "chunked", "recurrent", "only recurrent", "ring"]
ONE_WAY += ["recurrent and ring"]
LONG = 9 * BLOCK + 7


@pytest.mark.parametrize("caching", [True, False], ids=["prefix cache", "no prefix cache"])
@pytest.mark.parametrize("family", REWINDING + ONE_WAY)
def test_decode_computes_only_the_last_token_at_every_boundary(engine, family, caching):
    p, d = engine(family, caching=caching), engine(family, caching=caching)
    # One of these ends where the last token's window begins in a block that no later token sees.
    # Another ends a local chunk, of which nothing is then needed.
    for length in (*range(5 * BLOCK - 2, 5 * BLOCK + 3), *range(3 * WINDOW, 3 * WINDOW + 3)):
        transfer = Transfer(p, d, fresh(length))
        assert transfer.account == (0, length - (family in ONE_WAY), 0)
        assert transfer.computed_on_decode == 1
        assert d.cached_tokens[transfer.id] == 0


@pytest.mark.parametrize("family", REWINDING + ONE_WAY)
def test_a_cached_prefix_on_either_side_is_not_computed_again(engine, family):
    p, d = engine(family), engine(family)
    prompt, moved = fresh(LONG), LONG - (family in ONE_WAY)
    warm(p, prompt[: 8 * BLOCK])
    warm(d, prompt[: 3 * BLOCK])
    transfer = Transfer(p, d, prompt)
    assert transfer.account == (3 * BLOCK, moved - 3 * BLOCK, 0)
    assert (p.computed[transfer.id], transfer.computed_on_decode) == (moved - 8 * BLOCK, 1)
    assert d.cached_tokens[transfer.id] == 3 * BLOCK


@pytest.mark.parametrize("length", [6 * BLOCK, 6 * BLOCK + 1, LONG])
@pytest.mark.parametrize("family", ["full", *ONE_WAY])
def test_what_a_transfer_leaves_in_either_cache_is_right_for_the_next_turn(engine, family, length):
    p, d = engine(family), engine(family)
    prompt = fresh(length)
    Transfer(p, d, prompt)
    for side in (p, d):
        finish(side, side.add("next turn", prompt + fresh(BLOCK)))
        finish(side, side.add("other ending", prompt[:-1] + fresh(BLOCK)))
    assert p.cached_tokens["next turn"] >= 5 * BLOCK


@pytest.mark.parametrize("family", REWINDING + ONE_WAY)
def test_a_cut_keeps_what_arrived_wherever_that_is_of_use(engine, family):
    p, d = engine(family), engine(family)
    prompt, moved = fresh(LONG), LONG - (family in ONE_WAY)
    warm(d, prompt[: 2 * BLOCK])
    transfer = Transfer(p, d, prompt, cut=6 * BLOCK)
    kept = 6 * BLOCK if family in REWINDING else 2 * BLOCK
    assert transfer.account == (2 * BLOCK, kept - 2 * BLOCK, moved - kept)
    assert transfer.computed_on_decode == LONG - kept
    assert d.cached_tokens[transfer.id] == 2 * BLOCK


@pytest.mark.parametrize(
    ("family", "blocks", "size"),
    [
        # Two layers in each group. A block of attention has 64 bytes a token, and a state has 96.
        ("window", [WINDOW // BLOCK + 1, 10], 2 * 13 * 64 * BLOCK),
        ("chunked", [2, 10], 2 * 12 * 64 * BLOCK),
        ("ring", [1, 10], 2 * 11 * 64 * BLOCK),
        # The second state is the checkpoint.
        ("recurrent", [2, 10], 2 * (10 * 64 * BLOCK + 2 * 96)),
    ],
)
def test_only_what_decode_will_use_is_pinned_and_moved(engine, family, blocks, size):
    transfer = Transfer(engine(family), engine(family), fresh(LONG))
    assert transfer.blocks_by_group() == blocks
    assert (transfer.most_pins, transfer.bytes_pulled) == (sum(blocks), size)


@pytest.mark.parametrize("family", ["full", "window"])
@pytest.mark.parametrize(
    ("prefill", "decode"), [(None, "ngram"), ("ngram", None), ("draft_model", "draft_model")]
)
def test_speculation_moves_no_block_past_the_prompt(engine, family, prefill, decode):
    p, d = engine(family, speculation=prefill), engine(family, speculation=decode)
    transfer = Transfer(p, d, fresh(5 * BLOCK))
    assert max(transfer.blocks_by_group()) == 5
    assert transfer.computed_on_decode == 1


@pytest.mark.parametrize("caching", [True, False], ids=["prefix cache", "no prefix cache"])
@pytest.mark.parametrize("speculation", ["ngram", "draft_model"])
def test_a_state_is_found_among_the_blocks_for_drafts(engine, speculation, caching):
    p, d = (engine("recurrent", speculation=speculation, caching=caching) for _ in range(2))
    for length in range(5 * BLOCK - 3, 5 * BLOCK + 3):
        # The toy model cannot take back a draft, so the answer ends with the first step.
        transfer = Transfer(p, d, fresh(length), answer_tokens=1)
        assert (transfer.account, transfer.computed_on_decode) == ((0, length - 1, 0), 1)


@pytest.mark.parametrize("speculation", [None, "ngram", "draft_model"])
def test_a_window_is_cached_where_a_shortened_leg_ends_a_block(engine, speculation):
    p, d = (engine("window", speculation=speculation) for _ in range(2))
    prompt = fresh(5 * BLOCK + 1)
    Transfer(p, d, prompt)
    finish(p, p.add("next turn", prompt + fresh(BLOCK)))
    assert p.cached_tokens["next turn"] == 5 * BLOCK


@pytest.mark.parametrize("family", ["full", "window", "recurrent"])
def test_each_pipeline_stage_supplies_its_own_layers(engine, family):
    p, d = engine(family, stages=2), engine(family)
    assert [rank.pp for rank in p.description.ranks] == [0, 1]
    assert Transfer(p, d, fresh(LONG)).computed_on_decode == 1


@pytest.mark.parametrize(("theirs", "ours"), [(BLOCK // 2, 3 * BLOCK), (2 * BLOCK, BLOCK // 2)])
def test_unequal_blocks_are_converted_and_a_cut_keeps_whole_ones(engine, theirs, ours):
    p, d = engine(block=theirs), engine(block=ours)
    assert Transfer(p, d, fresh(LONG)).account == (0, LONG, 0)
    kept = 4 * BLOCK // ours * ours
    cut = Transfer(p, d, fresh(LONG), cut=4 * BLOCK)
    assert (cut.account, cut.computed_on_decode) == ((0, kept, LONG - kept), LONG - kept)
