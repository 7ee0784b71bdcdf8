"""Copies blocks within one rank's KV cache, on the host or on a GPU."""

import functools
from collections.abc import Sequence

import torch

from kvrelay.v1.types_pb2 import BlockRun
from kvrelay_connector.layout.ranges import Ranges
from kvrelay_connector.memory.rows import as_table, row_indices, widest_row
from kvrelay_connector.memory.tensors import KvCache

_PIECE_BYTES = 16 << 20
"""The most that is copied at once. Each piece passes through a temporary tensor, for which a GPU
has little room beside its KV cache."""


def copy_blocks(
    cache: KvCache,
    originals: Sequence[BlockRun],
    copies: Sequence[BlockRun],
    piece_bytes: int = _PIECE_BYTES,
) -> None:
    """Fill each block of `copies` from the block at the same place in `originals`.

    Call this on the engine's thread. On a GPU the copy is then queued on the compute stream, after
    every earlier step and before the coming forward pass, so nobody has to wait for it.
    """

    @functools.cache  # Layers that are laid out alike share their ranges.
    def rows(ranges: Ranges, width: int) -> Sequence[torch.Tensor]:
        on_device = row_indices(ranges, width).to(cache.allocations[0].device, non_blocking=True)
        return torch.split(on_device, piece_bytes // width)

    width_for = functools.cache(widest_row)
    sources, targets = (cache.map.locate(cache.map.whole(runs)) for runs in (originals, copies))
    for source, target in zip(sources, targets, strict=True):
        if not target.size:
            continue
        width = width_for(piece_bytes, source.ranges, target.ranges)
        table = as_table(cache.allocations[target.allocation][target.offset :], width)
        for read, write in zip(rows(source.ranges, width), rows(target.ranges, width), strict=True):
            table.index_copy_(0, write, table.index_select(0, read))
