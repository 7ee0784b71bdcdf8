"""Copies within one rank's cache, against the same bytes written by tensor indexing."""

import itertools

import pytest

from kvrelay.v1.types_pb2 import BlockRun
from kvrelay_connector.memory.copies import copy_blocks
from tests.connector.shards import Engine, Model, Shape

LAYOUTS = ["LBHN", "LBNH", "LHBN", "BLHN", "BLNH", "BHLN"]


@pytest.mark.parametrize("layers", ["fff", "wfwf", "sfsf"])
@pytest.mark.parametrize("piece_bytes", [16, 1 << 20])
def test_a_copy_fills_its_blocks_and_no_other_byte(layers, piece_bytes):
    for layout, tp, kernel_blocks in itertools.product(LAYOUTS, (1, 2, 4), (1, 2)):
        shape = Shape(tp=tp, layout=layout, kernel_blocks=kernel_blocks)
        # The engines have room for 40 tokens. Those from 20 on lend their blocks to the copy.
        copying, expected = (Engine(Model(layers), shape, tokens=40) for _ in range(2))
        originals = copying.groups.runs(copying.tables, 0, 18, 18)
        copies = copying.groups.runs([table[5:] for table in copying.tables], 0, 18, 18)
        for ours, theirs in zip(copying.shards.values(), expected.shards.values(), strict=True):
            ours.write(originals)
            theirs.write([*originals, *copies])
            assert ours.contents() != theirs.contents()
            copy_blocks(ours.cache, originals, copies, piece_bytes)
            assert ours.contents() == theirs.contents(), shape


def test_a_copy_of_one_group_leaves_the_others_alone():
    copying, expected = (Engine(Model("sfsf"), Shape(), tokens=8).write() for _ in range(2))
    [state] = [run for run in copying.runs() if copying.groups[run.group].recurrent]
    spare = BlockRun(
        group=state.group, first_index=state.first_index, block_ids=copying.tables[state.group][:1]
    )
    copy_blocks(copying.shards[0, 0].cache, [state], [spare])
    assert copying.contents() != expected.contents()
    expected.shards[0, 0].write([spare])
    assert copying.contents() == expected.contents()
