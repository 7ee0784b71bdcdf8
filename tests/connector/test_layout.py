import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay_connector.layout import LayerMemory, Layout, segments_by_layer

small = st.integers(1, 3)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    order=st.permutations(range(4)),
    sizes=st.tuples(small, small, small, small),
    split=small,
    data=st.data(),
)
def test_segments_are_exactly_the_bytes_that_indexing_selects(order, sizes, split, data):
    layers, heads, tokens, content = sizes
    blocks = 5
    logical = (layers, blocks * split, heads, tokens, content)
    physical = [*order, 4]
    allocation = np.arange(np.prod(logical), dtype=np.int32)
    cache = allocation.reshape([logical[axis] for axis in physical]).transpose(np.argsort(physical))
    layer = cache[data.draw(st.integers(0, layers - 1))]
    block_ids = data.draw(st.lists(st.integers(0, blocks - 1), unique=True, min_size=1))

    layout = Layout.of(layer.shape, [stride // 4 for stride in layer.strides], 4, blocks)
    memory = LayerMemory(allocation[layer.flat[0] :].data.cast("B"), layout)
    moved = np.frombuffer(b"".join(*segments_by_layer([memory], block_ids)), np.int32)

    wanted = [np.sort(layer[block * split : (block + 1) * split], None) for block in block_ids]
    assert moved.tolist() == np.concatenate(wanted).tolist()


def test_neighbouring_blocks_become_one_range():
    layout = Layout.of((8, 2, 4, 4), (32, 16, 4, 1), 2, blocks=8)
    assert layout.ranges([2, 3, 4, 0]) == [slice(128, 320), slice(0, 64)]


def test_a_cache_that_is_no_multiple_of_the_pool_is_refused():
    with pytest.raises(ValueError, match="does not hold 3 blocks"):
        Layout.of((8, 2), (2, 1), 4, blocks=3)
