from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from kvrelay_core.stripes import Stripe


@given(st.integers(1, 5000), st.integers(2, 12), st.integers(1, 6), st.sampled_from([16, 128]))
def test_stripes_tile_the_prompt_whatever_its_estimate_was(tokens, count, blocks, block):
    spans = [Stripe(n, count, blocks * block).span(tokens, block) for n in range(count)]
    if tokens <= (count - 1) * block:
        assert not any(spans)
        return
    assert all(spans) and (spans[0].start, spans[-1].stop) == (0, tokens)
    for earlier, later in pairwise(spans):
        assert earlier.stop == later.start and later.start % block == 0
        assert len(later) <= blocks * block
