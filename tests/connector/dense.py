"""The plainest cache there is, for tests that are about something other than layouts."""

from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.layout.ranges import CacheMap


def dense_map(layers, block_size, block_bytes):
    """Each layer has an allocation of its own, in which block `b` starts at `b * block_bytes`."""
    page = types.PageFormat(
        retention=types.RETENTION_FULL,
        packing=types.PACKING_HEAD,
        block_size=block_size,
        kernel_block_size=block_size,
        heads=1,
        rows=1,
        row_size=block_bytes,
    )
    cache = types.RankCache(tp_size=1)
    for index in range(layers):
        cache.layers.add(
            name=str(index), format=page, allocation=index, kernel_block_stride=block_bytes
        )
    return CacheMap(cache)
