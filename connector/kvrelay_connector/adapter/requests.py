"""The identity of a vLLM request's prompt, on which both ends of a transfer must agree."""

import functools
import secrets
from pathlib import Path

from vllm.v1.request import Request

from kvrelay_connector.adapter.vllm_versions import token_list
from kvrelay_connector.adapter.weights import sample_weights
from kvrelay_connector.state.prompt import Prompt


def prompt_of(request: Request) -> Prompt:
    lora = request.lora_request
    return Prompt.of(
        token_list(request.prompt_token_ids or ()),
        adapter=_adapter(lora.lora_int_id, lora.lora_path) if lora else None,
        cache_salt=request.cache_salt,
        media=[feature.identifier for feature in request.mm_features],
    )


def unique_prompt(request: Request) -> Prompt:
    """For a request whose KV cannot be transferred. Its digest matches no other's."""
    return Prompt(request.num_prompt_tokens, secrets.token_bytes(32))


def is_plain_text(request: Request) -> bool:
    """Whether the prompt is token ids and nothing else, so that it can be cut anywhere."""
    return has_only_token_ids(request) and not request.mm_features


def has_only_token_ids(request: Request) -> bool:
    """Prompt embeddings are never transferred, because there is no cheap way to compare them."""
    return request.prompt_token_ids is not None and request.prompt_embeds is None


@functools.lru_cache(maxsize=4096)
def _adapter(number: int, path: str) -> str:
    """Identify a LoRA adapter by its weights, because one name can stand for different weights on
    two engines, as in a rolling update.

    vLLM gives each loading a new `number`, so the folder is read again whenever vLLM reads it.
    """
    return sample_weights(Path(path)) if Path(path).is_dir() else path
