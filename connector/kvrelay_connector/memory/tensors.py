"""vLLM's KV cache tensors, seen as plain bytes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.layout.ranges import CacheMap, heads_per_rank
from kvrelay_core.errors import SetupError


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """What a layer's tensor does not show. `PageFormat` and `Sharding` explain the fields."""

    group: int
    block_size: int
    heads: int
    packing: types.Packing.ValueType
    retention: types.Retention.ValueType = types.RETENTION_FULL
    window: int = 0
    sections: Sequence[types.Section] = ()
    legacy: tuple[int, types.Packing.ValueType] | None = None
    """The heads and packing that a connector without `Sharding` would report for this layer, if
    they can differ. Engines with such a connector compare these values when they are paired."""


@dataclass(frozen=True, slots=True)
class KvCache:
    """One rank's KV cache: its memory, the map of it, and each layer's index in that map."""

    map: CacheMap
    allocations: list[torch.Tensor]
    """The memory that the map's offsets point into, as flat bytes on the cache's device."""
    layer_index: dict[str, int]


def map_caches(
    caches: Mapping[str, torch.Tensor], specs: Mapping[str, LayerSpec], blocks: int, tp_size: int
) -> KvCache:
    """Describe the layers in `specs`, in the model's order. Of layers that share a cache, only
    the first, which writes it, is kept."""
    description = types.RankCache(tp_size=tp_size)
    allocations: dict[int, torch.Tensor] = {}
    seen: set[tuple[int, int]] = set()
    for name in sorted(specs, key=lambda name: ([int(n) for n in re.findall(r"\d+", name)], name)):
        cache, spec = caches[name], specs[name]
        if (spec.group, cache.data_ptr()) in seen:
            continue
        seen.add((spec.group, cache.data_ptr()))
        storage = cache.untyped_storage()
        allocations[storage.data_ptr()] = cache.new_empty(0, dtype=torch.uint8).set_(storage)
        layer = _describe(name, cache, spec, blocks, tp_size)
        layer.allocation = list(allocations).index(storage.data_ptr())
        description.layers.append(layer)
    layer_index = {layer.name: index for index, layer in enumerate(description.layers)}
    return KvCache(CacheMap(description), list(allocations.values()), layer_index)


def _describe(
    name: str, cache: torch.Tensor, spec: LayerSpec, blocks: int, tp_size: int
) -> types.LayerCache:
    def unknown(why: str) -> SetupError:
        return SetupError(f"kvrelay cannot map {name}, of shape {tuple(cache.shape)}: {why}")

    if cache.ndim != 4 or cache.stride(3) != 1:
        raise unknown("it is not [block, head, row, content] with dense content")
    kernel_blocks, heads, rows, content = cache.shape
    split, remainder = divmod(kernel_blocks, blocks)
    if remainder or not split or spec.block_size % split:
        raise unknown(f"it does not hold {blocks} blocks of {spec.block_size} tokens")
    uneven = max(spec.heads, tp_size) % min(spec.heads, tp_size)
    if uneven or heads != heads_per_rank(spec.heads, tp_size):
        raise unknown(f"that is no equal share of {spec.heads} heads among {tp_size} ranks")
    if spec.packing == types.PACKING_TOKEN and rows != spec.block_size // split:
        raise unknown("its rows are not tokens")

    kernel_block_stride, head_stride, row_stride, _ = (n * cache.itemsize for n in cache.stride())
    legacy_heads, legacy_packing = spec.legacy or (spec.heads, spec.packing)
    page = types.PageFormat(
        group=spec.group,
        retention=spec.retention,
        window=spec.window,
        block_size=spec.block_size,
        kernel_block_size=spec.block_size // split,
        heads=legacy_heads,
        rows=rows,
        row_size=content * cache.itemsize,
        packing=legacy_packing,
        heads_interleaved=rows > 1 and head_stride <= row_stride,
        sharding=types.Sharding(heads=spec.heads, packing=spec.packing, sections=spec.sections),
    )
    return types.LayerCache(
        name=name,
        format=page,
        offset=int(cache.storage_offset()) * cache.itemsize,
        kernel_block_stride=kernel_block_stride,
        head_stride=head_stride,
        row_stride=row_stride,
    )
