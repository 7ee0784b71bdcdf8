"""vLLM's KV cache tensors, seen as plain bytes."""

import re
from collections.abc import Mapping

import torch

from kvrelay_connector.layout import LayerMemory, Layout


def map_caches(caches: Mapping[str, torch.Tensor], blocks: int) -> dict[str, LayerMemory]:
    """Each layer's memory by name, in layer order. Layers that share a cache appear once."""
    layers: dict[str, LayerMemory] = {}
    seen: set[int] = set()
    for name in sorted(caches, key=lambda name: [int(n) for n in re.findall(r"\d+", name)]):
        cache = caches[name]
        if cache.data_ptr() not in seen:
            seen.add(cache.data_ptr())
            layers[name] = _map(cache, blocks)
    return layers


def _map(cache: torch.Tensor, blocks: int) -> LayerMemory:
    allocation = torch.empty(0, dtype=torch.uint8).set_(cache.untyped_storage())
    data = allocation.numpy().data[int(cache.storage_offset()) * cache.element_size() :]
    return LayerMemory(data, Layout.of(cache.shape, cache.stride(), cache.element_size(), blocks))
