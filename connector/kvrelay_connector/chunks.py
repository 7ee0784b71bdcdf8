"""Arithmetic on token positions and blocks."""

from collections.abc import Sequence

from kvrelay.v1.types_pb2 import BlockRun, Chunk


def blocks_between(table: Sequence[int], start_token: int, end_token: int, size: int) -> list[int]:
    """The blocks of `table` that hold any of these tokens, if `start_token` begins a block."""
    return list(table[start_token // size : -(-end_token // size)])


def tail_of(chunk: Chunk, start_token: int, block_size: int) -> Chunk | None:
    """`chunk` from a block boundary on, or None if that is no boundary inside it."""
    if start_token % block_size or not chunk.start_token <= start_token < chunk.end_token:
        return None
    first = start_token // block_size
    runs = [
        BlockRun(
            group=run.group, first_index=first, block_ids=run.block_ids[first - run.first_index :]
        )
        for run in chunk.blocks
    ]
    return Chunk(start_token=start_token, end_token=chunk.end_token, blocks=runs)
