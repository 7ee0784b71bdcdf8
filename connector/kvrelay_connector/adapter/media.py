"""What two engines must agree on before one uses the other's KV for images, audio or video."""

from typing import Any

from vllm.config import VllmConfig

_SETTINGS = (
    *("media_io_kwargs", "mm_processor_kwargs", "mm_device_do_normalize"),
    *("mm_encoder_attn_dtype", "video_pruning_rate", "video_pruning_method"),
)
INCIDENTAL_KEYS = ("_name_or_path", "transformers_version")
"""The keys of a model's configuration that say only how it was saved or loaded."""


def media_settings(config: VllmConfig) -> dict[str, Any]:
    """All that decides how an item of media becomes embeddings. Empty if the engine takes none."""
    model = config.model_config
    if not (model.multimodal_config and model.supports_multimodal_inputs):
        return {}
    settings = {name: getattr(model.multimodal_config, name) for name in _SETTINGS}
    encoders = _without_incidentals(model.hf_config.to_dict())
    return settings | {"encoders": encoders, "processor": model.hf_image_processor_config}


def media_hashing(config: VllmConfig) -> str:
    """`Engine.media_hashing`. vLLM hashes an item together with the model's path."""
    media = config.model_config.multimodal_config
    # With no cache to find it in, vLLM gives an item a serial number in place of a hash.
    has_cache = media and (media.mm_processor_cache_gb or config.cache_config.enable_prefix_caching)
    if not (media and has_cache and media_settings(config)):
        return ""
    return f"{media.mm_hasher_algorithm} {config.model_config.model}"


def _without_incidentals(fields: dict[str, Any]) -> dict[str, Any]:
    """A model's configuration and those nested in it, without their `INCIDENTAL_KEYS`."""
    return {
        name: _without_incidentals(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if name not in INCIDENTAL_KEYS
    }
