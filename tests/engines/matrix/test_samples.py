"""`n > 1` on a decode engine without a prefix cache. `test_models.py` has engines with one."""

import pytest

from tests.engines.matrix.samples import CHOICES, sample
from tests.engines.models import BLOCK, TORCH_ROPE, tiny_args, tiny_model
from tests.engines.pair import pair

pytestmark = [pytest.mark.engine, pytest.mark.matrix, pytest.mark.every_release]


@pytest.mark.parametrize(
    ("family", "decode", "spared"),
    [("llama", ["-tp", 2], 0), ("window", [], 1), ("recurrent", [], 1)],
    ids=["dense on two ranks", "window", "recurrent"],
)
def test_no_choice_computes_the_prompt_again(tmp_path, family, decode, spared):
    # vLLM on a CPU crashes if it splits a seeded prompt, so all choices' prompts fit in one step.
    args = [*tiny_args(chunk=4096), *TORCH_ROPE, "--no-enable-prefix-caching"]
    with pair(tmp_path, tiny_model(family), args, decode=decode, shape={"spared": spared}) as both:
        for length in (400, 5 * BLOCK, 5 * BLOCK + 1):
            # Without the penalty, the tiny Gemma repeats one token and all choices are alike.
            choices, computed = sample(both, length, seed=length, repetition_penalty=100)
            assert len({tuple(choice.tokens) for choice in choices}) == CHOICES
            # vLLM counts the last token as computed only if it was no part of the transfer.
            assert computed == CHOICES * spared
