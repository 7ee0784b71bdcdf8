"""A pair of engines that a test can look into, and what each new family of models must show."""

import contextlib

import numpy as np
import pytest

from tests.engines.answers import TOLERANCE, ask, assert_equal, greedy
from tests.engines.checks import assert_pulled
from tests.engines.fleet import Engine
from tests.engines.models import BLOCK
from tests.engines.pair import fresh_prompt, pair
from tests.newest import inspection


@contextlib.contextmanager
def inspected_pair(folder, model, args, **options):
    """What is found out goes into the subfolders `plain`, `prefill` and `decode`."""
    args = [*args, *inspection.ENGINE_ARGS]
    plain, prefill, decode = (
        inspection.engine_env(folder / name) for name in ("plain", "prefill", "decode")
    )
    with (
        contextlib.closing(Engine(folder / "plain.log", model, args, plain)) as plain,
        pair(folder, model, args, env=decode, prefill_env=prefill, plain=plain, **options) as it,
    ):
        yield it


def assert_next_turn_reuses_the_prefix(engines, length=4 * BLOCK + 40):
    """Neither engine computes or pulls the first turn's whole blocks again."""
    prompt, held = fresh_prompt(length), length // BLOCK * BLOCK
    engines.check([greedy(prompt)])
    [transfer] = engines.check([greedy(prompt + fresh_prompt(2 * BLOCK))], cached=held)
    assert transfer.prefill_tokens.found == held, transfer


def assert_wrong_without(engines, layers, length=600):
    """The transfer looks whole, but the answer shows that these layers did not arrive."""
    body = greedy(fresh_prompt(length))
    with inspection.leaving_behind(engines.fleet.folder / "decode", layers):
        answer = ask(engines.fleet["decode-0"].http, body)
    assert_pulled(engines.fleet.transfer(answer), length, **engines.shape)
    expected = ask(engines.plain.http, body)
    with pytest.raises(AssertionError, match=r"log-probability|differs"):
        assert_equal(answer, expected)


def assert_drafts_kv_is_plain_vllms(engines, length, layers=1):
    """Wrong KV in a draft's layer leaves the text right, so this compares the KV itself."""
    engines.check([greedy(fresh_prompt(length), 12)])
    ours, plain = (
        inspection.draft_kv(engines.fleet.folder / n, length) for n in ("decode", "plain")
    )
    assert len(plain) == layers and ours.keys() == plain.keys()
    for name, expected in plain.items():
        assert np.abs(expected).max(axis=1).all(), "plain vLLM left a token without KV"
        wrong = np.flatnonzero(np.abs(ours[name] - expected).max(axis=1) > TOLERANCE)
        assert not wrong.size, f"the draft's KV differs in {name}, at the tokens {wrong}"


def assert_drafts_kv_is_wrong_without(engines, layer, layers=1):
    with (
        inspection.leaving_behind(engines.fleet.folder / "decode", layer),
        pytest.raises(AssertionError, match="the draft's KV differs"),
    ):
        assert_drafts_kv_is_plain_vllms(engines, 600, layers)
