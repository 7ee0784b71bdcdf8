"""An engine's fingerprint: all that decides the bytes in its blocks, and so which engines it can be
paired with. A new key stops it from pairing with every earlier release that lacks that key."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvrelay_connector.adapter.layers import has_draft_cache
from kvrelay_connector.adapter.media import INCIDENTAL_KEYS, media_settings
from kvrelay_connector.adapter.vllm_versions import CacheGroup, cache_groups
from kvrelay_connector.adapter.weights import sample_weights

Scale = tuple[str, str, tuple[float, ...]]
"""A layer, whether for its keys or its values, and the factors by which it stores them."""


def model_fingerprint(config: VllmConfig) -> dict[str, str]:
    """The part of a fingerprint that says which function the model computes."""
    model = config.model_config
    return {
        "weights": _weights(model),
        "model_config": _model_config(config),
        "dtype": str(model.dtype),
        "quantization": str(model.quantization),
    }


def fingerprint(
    config: VllmConfig, caches: KVCacheConfig, tensors: Mapping[str, torch.Tensor]
) -> dict[str, str]:
    """All that decides the bytes in one worker's blocks, but for the scales."""
    groups = cache_groups(config, caches)
    # Attention comes first, unless this pipeline stage has none.
    group = min(groups, key=lambda group: (not group.specs, group.shape.is_state))
    name = next(iter(group.specs))
    layer = config.compilation_config.static_forward_context[name]
    fields = {
        **model_fingerprint(config),
        "long_rope": _uses_long_rope(config),
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "block_size": group.shape.block_size,
        "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
        "layers": sum(len(group.specs) for group in groups),
        "block_shape": tuple(tensors[name].shape[1:]),
        "layout": caches.kv_cache_layout,
        "attention_backend": layer.get_attn_backend().get_name(),
        # CPU kernels arrange each block for the instruction set that they use.
        "packing": getattr(layer, "isa", None),
    }
    # These are left out where they do not apply, so that plain models pair across releases.
    media = media_settings(config)
    extras = {
        "draft_model": _draft_model(config),
        "recurrent_state": _state(config, groups),
        "context_parallelism": _context_parallelism(config, groups),
        "media": _digest(media) if media else "",
    }
    return {name: str(value) for name, value in fields.items()} | {
        name: value for name, value in extras.items() if value
    }


def scales_of(config: VllmConfig, layer_names: Iterable[str]) -> set[Scale]:
    """The factors other than 1 that an 8-bit cache's bytes are meaningless without."""
    layers = config.compilation_config.static_forward_context
    return {
        (name, part, tuple(scale.flatten().tolist()))
        for name in layer_names
        for part in ("_k_scale", "_v_scale")
        if (scale := getattr(layers[name], part, None)) is not None and (scale != 1).any()
    }


def scale_fields(scales: Iterable[Scale]) -> dict[str, str]:
    """The fingerprint's part for all workers' scales, however the layers are shared out."""
    distinct = sorted(set(scales))
    return {"kv_scales": _digest(distinct)} if distinct else {}


def _draft_model(config: VllmConfig) -> str:
    """Identify the draft model, whose layers share the blocks and must be filled by the source too.
    Speculation that keeps no KV, such as by n-grams, does not affect pairing."""
    speculation = config.speculative_config
    if speculation is None or not has_draft_cache(config):
        return ""
    draft = f"{speculation.method} {_weights(speculation.draft_model_config)}"
    lookahead = config.num_prefill_lookahead_tokens
    return f"{draft}, reading {lookahead} tokens ahead" if lookahead > 1 else draft


def _context_parallelism(config: VllmConfig, groups: Sequence[CacheGroup]) -> str:
    """How the ranks share out a block's tokens, if they do."""
    for shape in (group.shape for group in groups if group.shape.context_ranks > 1):
        run = config.parallel_config.cp_kv_cache_interleave_size
        return f"{shape.context_ranks} ranks taking {run} of {shape.block_size} tokens in turn"
    return ""


def _state(config: VllmConfig, groups: Sequence[CacheGroup]) -> str:
    if not any(group.shape.recurrent for group in groups):
        return ""
    cache = config.cache_config
    return f"{get_conv_state_layout()} {cache.mamba_cache_dtype} {cache.mamba_ssm_cache_dtype}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _model_config(config: VllmConfig) -> str:
    """A digest of the model's configuration. It covers overrides such as RoPE scaling, which change
    the keys and not their shape."""
    fields = config.model_config.hf_text_config.to_dict()
    # Nested configurations keep theirs, since a change would stop pairing with earlier releases.
    return _digest({name: value for name, value in fields.items() if name not in INCIDENTAL_KEYS})


def _weights(model: ModelConfig) -> str:
    if Path(model.model).is_dir():
        return sample_weights(Path(model.model))
    # A branch can be at different commits on two hosts. The cache keeps a folder per commit.
    revision = getattr(model.revision, "resolved", model.revision)
    cached = try_to_load_from_cache(model.model, "config.json", revision=revision)
    return f"{model.model}@{Path(cached).parent.name if isinstance(cached, str) else revision}"


def _uses_long_rope(config: VllmConfig) -> bool:
    """LongRoPE rotates every key differently once --max-model-len passes the original length."""
    model = config.model_config
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings") or getattr(
        model.hf_text_config, "original_max_position_embeddings", 0
    )
    return rope.get("rope_type") == "longrope" and model.max_model_len > original
