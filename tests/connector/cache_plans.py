"""A toy model's KV cache, planned and laid out by whichever release of vLLM is on the path."""

from types import SimpleNamespace

import torch
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput

from kvrelay_connector.adapter.vllm_versions import RELEASE, cache_groups
from tests.connector.families import WINDOW

LAYOUT = KVCacheLayout.LBHNC


def plan(config, layers, stages):
    """Each stage's `KVCacheConfig`, and the scheduler's. `layers` gives each one's kind by name."""
    config.cache_config.kv_cache_layout = LAYOUT.name
    backend = SimpleNamespace(get_name=lambda: "TRITON_ATTN")
    for name in layers:
        layer = SimpleNamespace(get_attn_backend=lambda: backend, _k_scale=torch.tensor(1.0))
        config.compilation_config.static_forward_context[name] = layer
    names, share = list(layers), -(-len(layers) // stages)
    by_stage = [
        {name: _layer(config, layers[name]) for name in names[first : first + share]}
        for first in range(0, len(names), share)
    ]
    memory = [1 << 30] * stages
    if RELEASE < (0, 35):
        managers.register_all_kvcache_specs(config)
    if RELEASE < (0, 33):
        plans = kv_cache_utils.get_kv_cache_configs(config, by_stage, memory)
    else:
        from vllm.v1.core import kv_cache_planning as planning

        groups = planning.get_global_kv_cache_groups(config, by_stage)
        if RELEASE < (0, 36):
            plans = planning.get_kv_cache_configs(config, by_stage, memory, groups)
        else:
            shared, plans = planning.plan_kv_cache(config, by_stage, memory, groups)
    shapes = [group.shape for group in cache_groups(config, plans[0])]
    config.cache_config.block_size = min(shape.block_size for shape in shapes if shape.cacheable)
    for caches in plans:
        caches.kv_cache_layout = LAYOUT.name
    if RELEASE < (0, 36):
        shared = kv_cache_utils.generate_scheduler_kv_cache_config(plans)
    return plans, shared


def allocate(config, caches):
    """Each layer's view of one allocation, as a worker gets them."""
    groups = cache_groups(config, caches)
    specs = {name: spec for group in groups for name, spec in group.specs.items()}
    raw = torch.zeros(max(tensor.size for tensor in caches.kv_cache_tensors), dtype=torch.int8)
    views = {}
    for tensor in caches.kv_cache_tensors:
        spec = specs[tensor.layers[0]]
        layers = interface.create_kv_cache_views(raw, spec, caches.num_blocks, LAYOUT, tensor)
        views.update(zip(tensor.layers, layers, strict=True))
    return views


def runner_output(names, sampled, connector_output):
    indices = {} if RELEASE >= (0, 34) else {"req_id_to_index": {n: i for i, n in enumerate(names)}}
    return ModelRunnerOutput(
        names, sampled_token_ids=sampled, kv_connector_output=connector_output, **indices
    )


def _layer(config, kind):
    cache = config.cache_config
    if kind == "state":
        return _state(cache, config.num_speculative_tokens)
    page = {"block_size": cache.block_size, "num_kv_heads": 2, "head_size": 4}
    page |= {
        "mla": {"dtype": torch.float32, "num_kv_heads": 1, "max_tp_shards": 1},
        "indexer": {"dtype": torch.uint8, "num_kv_heads": 1, "max_tp_shards": 1, "head_size": 12},
        "ring": {"dtype": torch.float32, "block_size": 8, "head_size": cache.block_size // 2},
        "fp8": {"dtype": torch.uint8, "kv_quant_mode": interface.KVQuantMode.FP8_PER_TENSOR},
        "int8": {"dtype": torch.int8, "kv_quant_mode": interface.KVQuantMode.INT8_PER_TOKEN_HEAD},
    }.get(kind, {"dtype": torch.float32})
    name, policy = {
        "window": ("SlidingWindow", {"sliding_window": WINDOW}),
        "chunked": ("ChunkedLocalAttention", {"attention_chunk_size": WINDOW}),
        "dflash": ("DFlashSlidingWindow", {"sliding_window": WINDOW, "num_lookahead_tokens": 3}),
        "ring": ("CircularBuffer", {}),
        "sinks": ("SinkFullAttention", {"sink_len": cache.block_size}),
    }.get(kind, ("FullAttention", {}))
    is_mla = kind in ("mla", "indexer")
    if RELEASE < (0, 35):
        spec = "MLAAttentionSpec" if is_mla else f"{name}Spec"
        return getattr(interface, spec)(**page, **policy)
    spec = interface.MLAAttentionSpec if is_mla else interface.AttentionSpec
    return getattr(managers, f"{name}Manager").layer_config(spec(**page), **policy)


def _state(cache, drafts):
    page = {
        "block_size": cache.mamba_block_size,
        "shapes": ((3, 8),),
        "dtypes": (torch.float32,),
        "page_size_padded": cache.block_size * 64,  # An attention layer's page.
    }
    if RELEASE < (0, 35):
        return interface.MambaSpec(
            **page, mamba_cache_mode=cache.mamba_cache_mode, num_speculative_blocks=drafts
        )
    return managers.MambaManager.layer_config(
        interface.MambaSpec(**page),
        enable_prefix_caching=cache.enable_prefix_caching,
        **({"num_speculative_blocks": drafts} if drafts else {}),
    )
