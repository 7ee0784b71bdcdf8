"""Drafts that read ahead or have a window, on vLLM's own scheduler.

The toy draft's KV for a token depends on those that follow it, as a real one's does. So a test
fails if a sink is given KV that its source made from a sampled or a guessed token.
"""

from unittest import mock

import pytest

from kvrelay_core.engine_config import Ticket
from kvrelay_core.topology import mismatch
from tests.connector import conftest
from tests.connector.chains import Chain
from tests.connector.families import BLOCK, WINDOW
from tests.connector.transfers import Transfer, finish, fresh, warm

pytestmark = pytest.mark.slow

engine, engine_env, start = conftest.engine, conftest.engine_env, conftest.start

LENGTHS = range(5 * BLOCK - 1, 5 * BLOCK + 5)
MODULES = "three-mtp-modules"


@pytest.mark.parametrize(
    ("family", "speculation", "spared"),
    [
        *[("full", "mtp", 0), ("window", "mtp", 1), ("recurrent", "mtp", 1)],
        *[("full", MODULES, 3), ("window", MODULES, 3)],
    ],
)
def test_a_drafts_kv_comes_from_the_prompts_own_tokens(engine, family, speculation, spared):
    p, d = (engine(family, speculation=speculation) for _ in range(2))
    for length in LENGTHS:
        transfer = Transfer(p, d, prompt := fresh(length), answer_tokens=1)
        assert transfer.account == (0, length - spared, 0)
        assert transfer.computed_on_decode == max(spared, 1)
        for side in (p, d):
            finish(side, side.add(name := f"after {length}", prompt + fresh(BLOCK)))
    assert p.cached_tokens[name] == d.cached_tokens[name] == 5 * BLOCK


@pytest.mark.parametrize(("speculation", "overrun"), [("mtp", 0), (MODULES, 3)])
def test_so_does_that_of_a_head(engine, speculation, overrun):
    p, d = (engine(speculation=speculation) for _ in range(2))
    transfer = Transfer(p, d, fresh(6 * BLOCK), tail=2 * BLOCK)
    assert transfer.account == (0, 4 * BLOCK, 0)
    assert transfer.computed == 6 * BLOCK + overrun


@pytest.mark.parametrize("speculation", ["mtp", MODULES])
def test_a_loan_ends_where_the_draft_had_read_the_same_tokens(engine, speculation):
    d, p, other = (engine(speculation=speculation) for _ in range(3))
    shared = fresh(5 * BLOCK + 3)
    warm(d, shared)
    assert Chain(d, p, other, prompt=shared + fresh(2 * BLOCK)).lent == 5 * BLOCK
    assert Chain(d, other, prompt=shared[: 5 * BLOCK] + fresh(2 * BLOCK)).computed[1] == 3 * BLOCK


def test_a_window_that_a_cache_hit_leaves_short_is_not_announced(engine):
    p, prompt = engine("window", speculation=MODULES), fresh(5 * BLOCK + 3)
    warm(p, prompt)
    finish(p, p.add("leg", prompt, params=Ticket("prefill", "t", "l", "secret").to_params()))
    [ended] = p.link.reported("lease_ended")
    assert "lacked a window's start" in ended.failure.detail
    assert not p.link.reported("chunk_announced")


def test_a_leg_with_a_grammar_is_not_forced_and_caches_no_guess(start):
    p = start("recurrent", speculation="mtp")
    ticket = Ticket("prefill", "t", "l", "secret").to_params()
    forced = p.add("forced", prompt := fresh(2 * BLOCK + 1), params=ticket)
    with mock.patch.object(type(forced), "use_structured_output", True):
        free = p.add("free", prompt, params=ticket)
    assert (forced.sampling_params.allowed_token_ids, len(forced.block_hashes)) == (prompt[-1:], 2)
    assert (free.sampling_params.allowed_token_ids, len(free.block_hashes)) == (None, 1)


def test_engines_whose_drafts_read_unequally_far_do_not_pair(start):
    def two_drafts(config):
        config.speculative_config.num_speculative_tokens = 2

    p, d = start(speculation=MODULES), start(speculation=MODULES, edit=two_drafts)
    assert "reading 2 tokens ahead for decode" in mismatch(p.description, d.description)


def test_of_a_drafts_window_only_the_end_moves(engine):
    p, d = (engine(speculation="draft_model", draft="dflash") for _ in range(2))
    for length in (*LENGTHS, 9 * BLOCK + 7):
        transfer = Transfer(p, d, prompt := fresh(length))
        assert (transfer.account, transfer.computed_on_decode) == ((0, length - 1, 0), 1)
    assert transfer.blocks_by_group()[0] == WINDOW // BLOCK + 1
    assert Transfer(p, d, prompt + fresh(BLOCK)).account == (9 * BLOCK, BLOCK + 6, 0)
