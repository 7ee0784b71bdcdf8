"""How finely each of vLLM's caches can be cut. Whatever is not known to be safe stays whole."""

from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec, MambaSpec

from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.adapter.layers import total_kv_heads
from kvrelay_connector.adapter.state_sections import sections_of
from kvrelay_connector.adapter.vllm_versions import CacheGroup
from kvrelay_connector.layout.groups import Group
from kvrelay_connector.memory.tensors import LayerSpec

# A cache's tensor always has a head axis and a token axis, but a backend may read the memory
# behind them in any way that it likes. The backends here use those axes as they are named.
_PACKING = {
    "CPU_ATTN": types.PACKING_HEAD,
    "CPU_MLA": types.PACKING_TOKEN,
    "CUTLASS_MLA": types.PACKING_TOKEN,
    "FLASH_ATTN": types.PACKING_TOKEN,
    "FLASH_ATTN_MLA": types.PACKING_TOKEN,
    "FLASHINFER": types.PACKING_TOKEN,
    "FLASHINFER_MLA": types.PACKING_TOKEN,
    "FLASHMLA": types.PACKING_TOKEN,
    "FLEX_ATTENTION": types.PACKING_TOKEN,
    "TRITON_ATTN": types.PACKING_TOKEN,
    "TRITON_MLA": types.PACKING_TOKEN,
}
# These backends do too, but connectors from before `Sharding` do not know them. Add new ones here:
# a change to `_PACKING` would stop engines from pairing with such connectors.
_LATER_PACKING = {
    "FLASH_ATTN_DIFFKV": types.PACKING_TOKEN,
    "FLASHINFER_TS": types.PACKING_TOKEN,
    "TRITON_ATTN_DIFFKV": types.PACKING_TOKEN,
    "TRITON_FLASH_ATTN": types.PACKING_TOKEN,
    "TRITON_FLASHINFER": types.PACKING_TOKEN,
}


def layer_specs(config: VllmConfig, groups: Sequence[CacheGroup]) -> dict[str, LayerSpec]:
    """Every layer of this pipeline stage, by name."""
    return {
        name: layer_spec(config, name, spec, index, group.shape)
        for index, group in enumerate(groups)
        for name, spec in group.specs.items()
    }


def layer_spec(
    config: VllmConfig, name: str, spec: KVCacheSpec, group: int, shape: Group
) -> LayerSpec:
    """Describe one layer of the KV cache group that has this index and shape."""
    tp_size = config.parallel_config.tensor_parallel_size
    if isinstance(spec, AttentionSpec):
        layer = config.compilation_config.static_forward_context[name]
        backend = layer.get_attn_backend().get_name()
        known = _PACKING.get(backend, types.PACKING_RANK)
        best = _LATER_PACKING.get(backend, known)
        heads, packing = _attention_heads(spec, tp_size, best, total_kv_heads(config, name))
        # A connector from before `Sharding` pairs only if it is given the values that it computes.
        model_heads = config.model_config.get_total_num_kv_heads()
        legacy = _attention_heads(spec, tp_size, known, model_heads)
        if shape.context_ranks > 1:
            # Each rank has other tokens, so none is a replica, and only its like can use them.
            heads, packing = legacy = spec.num_heads * tp_size, types.PACKING_RANK
        return LayerSpec(
            group, shape.block_size, heads, packing, shape.retention, shape.window, legacy=legacy
        )
    if isinstance(spec, MambaSpec) and spec.tp_replicated:
        return LayerSpec(group, shape.block_size, 1, types.PACKING_HEAD, types.RETENTION_STATE)
    # A state is several tensors, each sharded in its own way, in one run of bytes.
    return LayerSpec(
        group,
        shape.block_size,
        tp_size,
        types.PACKING_RANK,
        types.RETENTION_STATE,
        sections=sections_of(spec, tp_size),
    )


def _attention_heads(
    spec: AttentionSpec, tp_size: int, packing: types.Packing.ValueType, total_heads: int
) -> tuple[int, types.Packing.ValueType]:
    """The layer's distinct heads and its packing, given the backend's and the model's."""
    unshared = spec.num_heads * tp_size
    if spec.num_head_slots is not None:
        return unshared, types.PACKING_RANK
    if spec.state_content_bytes is not None or spec.tokens_per_state != 1:
        packing = types.PACKING_RANK  # Scales or compressed tokens, in a format of their own.
    if spec.num_heads == 1 and spec.max_tp_shards == 1:
        # Every rank has the whole cache, as with MLA, so there is never a head to cut.
        return 1, types.PACKING_HEAD if packing == types.PACKING_RANK else packing
    if spec.num_heads > 1 or packing == types.PACKING_RANK:
        return unshared, packing
    distinct = spec.max_tp_shards or total_heads
    return unshared if tp_size % distinct else distinct, packing
