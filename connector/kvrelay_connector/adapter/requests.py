"""A vLLM request as a prompt to transfer."""

import dataclasses
import functools
import secrets
from pathlib import Path

from vllm.v1.request import Request

from kvrelay_connector.adapter.vllm_versions import token_list
from kvrelay_connector.adapter.weights import sample_weights
from kvrelay_connector.state.prompt import Prompt


def prompt_of(request: Request, *, can_rewind: bool = True) -> Prompt:
    if request.prompt_token_ids is None or request.prompt_embeds is not None:
        return _unmatchable(request)  # Embeddings have no cheap identity.
    if not (can_rewind or _can_stop_early(request)):
        return _unmatchable(request)
    lora = request.lora_request
    prompt = Prompt.of(
        token_list(request.prompt_token_ids),
        adapter=_adapter(lora.lora_int_id, lora.lora_path) if lora else None,
        cache_salt=request.cache_salt,
        media=[feature.identifier for feature in request.mm_features],
    )
    return prompt if can_rewind else dataclasses.replace(prompt, tokens=prompt.tokens - 1)


def stop_early(request: Request) -> None:
    """Take the last token off a prefill leg, before it is scheduled.

    The decode engine must compute that token to sample from it, so a state must not have seen it.
    vLLM has no hook for this. Its own connectors edit the request in the same way.
    """
    assert request.prompt_token_ids is not None
    del request.prompt_token_ids[-1:], request._all_token_ids[-1:], request.block_hashes[-1:]
    request.num_prompt_tokens -= 1
    request.max_tokens = 1  # A second step would advance the state while it is being read.
    request.update_block_hashes()


def _can_stop_early(request: Request) -> bool:
    length, sampling = request.num_prompt_tokens, request.sampling_params
    places = (feature.mm_position for feature in request.mm_features)
    ends_in_media = any(place.offset + place.length >= length for place in places)
    scores_prompt = sampling is None or sampling.prompt_logprobs is not None
    return length > 1 and not ends_in_media and not scores_prompt


def _unmatchable(request: Request) -> Prompt:
    return Prompt(request.num_prompt_tokens, secrets.token_bytes(32))


@functools.lru_cache(maxsize=4096)
def _adapter(number: int, path: str) -> str:
    """One name can stand for different weights on two engines, as in a rolling update.

    vLLM numbers each loading, so a folder is read again whenever vLLM has been told to.
    """
    return sample_weights(Path(path)) if Path(path).is_dir() else path
