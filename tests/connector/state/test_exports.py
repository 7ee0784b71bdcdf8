"""A read stays within its lease in every group. The prompt's second chunk is granted."""

import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.kv_pb2 import Read
from kvrelay_connector.state.errors import ReadError
from kvrelay_connector.state.exports import Exports
from kvrelay_connector.state.messages import Grant
from tests.connector.shards import CONTENT, Engine, Model, Shape

ENGINE = Engine(Model("fw"), Shape(), tokens=24)
CACHE = ENGINE.shards[0, 0].cache.map
FULL, WINDOW = ENGINE.runs(8)


def read(blocks=(FULL, WINDOW), start=8, end=24, **piece):
    whole = {"layers": [0], "heads": 2, "start_token": 8, "end_token": 24, "tile_size": 4}
    return Read(
        lease_id="l",
        read_token="secret",
        incarnation="life",
        chunk=types.Chunk(start_token=start, end_token=end, blocks=blocks),
        slices=[whole | piece] if piece else [],
    )


@pytest.fixture
def exports():
    exports = Exports("life", CACHE)
    exports.grant(0, Grant("l", "secret", ENGINE.chunk(8)))
    return exports


def test_a_read_without_slices_gets_whole_blocks(exports):
    layers = CACHE.locate(exports.open(read()).selection)
    assert [layer.size for layer in layers] == [n * 2 * CONTENT * 4 for n in (16, 8)]


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (read(start=4), "those blocks"),
        (read(end=20), "those blocks"),
        (read(ENGINE.runs(4)), "those blocks"),
        (read([FULL, FULL]), "those blocks"),
        (read([{"group": 1, "first_index": 2, "block_ids": FULL.block_ids}]), "those blocks"),
        (read([{"group": 2, "block_ids": [0]}]), "those blocks"),
        (read(layers=[1]), "tokens 8 to 24 are not in group 1's blocks"),
        (read([WINDOW], layers=[0]), "not in group 0's blocks"),
        (read(end_token=28), "not in group 0's blocks"),
        (read(first_head=1), "2 heads from 1 are not among 2"),
        (read(tile_size=8), "tiles of 8"),
        (read(layers=[2]), "some of 2 layers"),
        (read(layers=[0, 0]), "each once"),
    ],
)
def test_a_read_past_the_lease_is_refused(exports, asked, cause):
    with pytest.raises(ReadError, match=f"the lease does not cover .*{cause}"):
        exports.open(asked)


def test_no_receipt_vouches_for_a_layer_that_is_not_computed(exports):
    reading = exports.open(read(layers=[0]))
    with pytest.raises(ReadError, match="before its layers were computed"):
        reading.confirm(1)
    exports.computed(1, exports.step, [0])
    assert reading.confirm(3).layer_computed_ago_ms == [2000]
