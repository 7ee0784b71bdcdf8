"""What vLLM's configuration says about one layer that has a cache."""

import re

from vllm.config import VllmConfig


def has_draft_cache(config: VllmConfig) -> bool:
    """Whether the engine speculates with a model that keeps KV, and not with n-grams or the like.

    A prefill engine can be told to fill that KV and make no drafts. It then has no lookahead.
    """
    fills_only = getattr(config.speculative_config, "prefill_context_kv_only", False)
    return bool(config.num_lookahead_tokens or fills_only)


def is_draft(config: VllmConfig, name: str) -> bool:
    if not has_draft_cache(config):
        return False
    if getattr(config.compilation_config.static_forward_context[name], "is_draft_layer", False):
        return True
    # Only the newer model runner sets that mark. Under the older, a draft's layers either have a
    # prefix of their own or are numbered on from the target's.
    return bool(re.search(r"\b(draft_model|mtp)\.", name)) or _target_index(config, name) is None


def runs_once(config: VllmConfig, name: str) -> bool:
    """Whether the layer's attention runs once in a step, so that its hook means that its KV is
    final. With micro-batches it runs for each of them, and a draft model's for each guess."""
    return not (config.parallel_config.use_ubatching or is_draft(config, name))


def total_kv_heads(config: VllmConfig, name: str) -> int:
    """An attention layer's KV heads over all ranks. In Gemma 4 they differ from layer to layer."""
    model = config.model_config
    if config.speculative_config and is_draft(config, name):
        model = config.speculative_config.draft_model_config
    elif (index := _target_index(config, name)) is not None:
        return int(model.model_arch_config[index].total_num_kv_heads)
    return int(model.get_total_num_kv_heads())


def _target_index(config: VllmConfig, name: str) -> int | None:
    """The first number in the name, if the target model has a layer of that number."""
    number = re.search(r"\d+", name)
    layers = config.model_config.get_total_num_hidden_layers()
    return int(number[0]) if number and int(number[0]) < layers else None
