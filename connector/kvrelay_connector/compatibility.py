"""Which engines the connector can serve, and which of those can be paired."""

import hashlib
import json
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig

from kvrelay_connector.weights import sample_weights
from kvrelay_core.errors import SetupError


def check_supported(config: VllmConfig, caches: KVCacheConfig) -> None:
    """Refuse by name whatever would be served wrongly."""
    parallel, groups = config.parallel_config, caches.kv_cache_groups
    specs = [type(group.kv_cache_spec) for group in groups]
    device = config.device_config.device_type
    transfer = config.kv_transfer_config
    unsupported = {
        f"KV caches on {device} devices": device != "cpu",
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "speculative decoding": config.speculative_config is not None,
        f"KV caches of kind {', '.join(spec.__name__ for spec in specs)}": (
            specs != [FullAttentionSpec]
        ),
        'a kv_load_failure_policy other than "recompute"': (
            transfer is not None and transfer.kv_load_failure_policy != "recompute"
        ),
    }
    if found := [feature for feature, present in unsupported.items() if present]:
        raise SetupError(f"kvrelay does not support {' or '.join(found)}")


def fingerprint(config: VllmConfig, caches: KVCacheConfig, cache: torch.Tensor) -> dict[str, str]:
    """All that decides the bytes in a block. `cache` is any one layer's."""
    model, group = config.model_config, caches.kv_cache_groups[0]
    attention = config.compilation_config.static_forward_context[group.layer_names[0]]
    fields = {
        "weights": _weights(config),
        "model_config": _model_config(config),
        "long_rope": _uses_long_rope(config),
        "dtype": model.dtype,
        "quantization": model.quantization,
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "block_size": group.kv_cache_spec.block_size,
        "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
        "layers": len(group.layer_names),
        "block_shape": tuple(cache.shape[1:]),
        "layout": caches.kv_cache_layout,
        "attention_backend": attention.get_attn_backend().get_name(),
        # CPU kernels arrange each block for the instruction set that they use.
        "packing": getattr(attention, "isa", None),
    }
    return {name: str(value) for name, value in fields.items()}


def _model_config(config: VllmConfig) -> str:
    """Covers overrides such as RoPE scaling, which change the keys and not their shape."""
    fields = config.model_config.hf_text_config.to_dict()
    for incidental in ("_name_or_path", "transformers_version"):
        fields.pop(incidental, None)
    return hashlib.sha256(json.dumps(fields, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _weights(config: VllmConfig) -> str:
    model = config.model_config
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
