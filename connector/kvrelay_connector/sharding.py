"""How finely each of vLLM's caches can be cut. Whatever is not known to be safe stays whole."""

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec, MambaSpec

from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.caches import LayerSpec
from kvrelay_connector.groups import Group

# A cache's tensor always has a head axis and a token axis, but a backend may read the memory
# behind them in any way that it likes. These are the ones that take the axes at their word.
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


def layer_spec(
    config: VllmConfig, name: str, spec: KVCacheSpec, group: int, shape: Group
) -> LayerSpec:
    """Judge one layer of the KV cache group that has this index and shape."""
    if isinstance(spec, AttentionSpec):
        backend = config.compilation_config.static_forward_context[name].get_attn_backend()
        heads, packing = _attention_heads(config, spec, backend.get_name())
        retention = types.RETENTION_WINDOW if shape.window else types.RETENTION_FULL
        return LayerSpec(group, shape.block_size, heads, packing, retention, shape.window or 0)
    # A state is several tensors, each sharded in its own way, in one run of bytes.
    heads, packing = config.parallel_config.tensor_parallel_size, types.PACKING_RANK
    if isinstance(spec, MambaSpec) and spec.tp_replicated:
        heads, packing = 1, types.PACKING_HEAD
    return LayerSpec(group, shape.block_size, heads, packing, types.RETENTION_STATE)


def _attention_heads(
    config: VllmConfig, spec: AttentionSpec, backend: str
) -> tuple[int, types.Packing.ValueType]:
    tp_size = config.parallel_config.tensor_parallel_size
    unshared = spec.num_heads * tp_size
    packing = _PACKING.get(backend, types.PACKING_RANK)
    if spec.num_head_slots is not None:
        return unshared, types.PACKING_RANK
    if spec.state_content_bytes is not None or spec.tokens_per_state != 1:
        packing = types.PACKING_RANK  # Scales or compressed tokens, in a format of their own.
    if spec.num_heads == 1 and spec.max_tp_shards == 1:
        # Every rank has the whole cache, as with MLA, so there is never a head to cut.
        return 1, types.PACKING_HEAD if packing == types.PACKING_RANK else packing
    if spec.num_heads > 1 or packing == types.PACKING_RANK:
        return unshared, packing
    distinct = spec.max_tp_shards or config.model_config.get_total_num_kv_heads()
    return unshared if tp_size % distinct else distinct, packing
