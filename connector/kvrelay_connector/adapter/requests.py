"""What of a vLLM request is transferred: its prompt's identity, and where the transfer ends."""

import functools
import math
import secrets
from pathlib import Path

from vllm.v1.request import Request

from kvrelay_connector.adapter.vllm_versions import token_list
from kvrelay_connector.adapter.weights import sample_weights
from kvrelay_connector.layout.groups import Groups
from kvrelay_connector.state.prompt import Prompt
from kvrelay_core.engine_config import Ticket


def prompt_of(request: Request, *, can_rewind: bool = True) -> Prompt:
    """The request's prompt. If its KV cannot be transferred, the digest matches no other's."""
    if not (_has_only_token_ids(request) and (can_rewind or _can_stop_early(request))):
        return Prompt(request.num_prompt_tokens, secrets.token_bytes(32))
    lora = request.lora_request
    return Prompt.of(
        token_list(request.prompt_token_ids or ()),
        adapter=_adapter(lora.lora_int_id, lora.lora_path) if lora else None,
        cache_salt=request.cache_salt,
        media=[feature.identifier for feature in request.mm_features],
    )


def end_token_of(request: Request, *, can_rewind: bool) -> int:
    """Where the request's transfer ends: after the prompt, or one token earlier if the cache
    cannot rewind. The sink must compute the last token to sample from it, and a recurrent state or
    a window that has already seen that token cannot take it again."""
    stops_early = not can_rewind and _has_only_token_ids(request) and _can_stop_early(request)
    return request.num_prompt_tokens - stops_early


def head_of(request: Request, ticket: Ticket, groups: Groups) -> int:
    """Where a source's leg ends if it leaves a tail to its sink, or 0 if it computes all.

    The end fills whole blocks on both engines, and is as near to the planned one as that allows.
    """
    may_cut = ticket.leg == "prefill" and not ticket.load_id and groups.keeps_prefix
    if not (may_cut and ticket.tail_tokens > 0 and is_plain_text(request)):
        return 0
    step, length = math.lcm(groups.block_size, ticket.alignment or 1), request.num_prompt_tokens
    end = max(round((length - ticket.tail_tokens) / step), 1) * step
    return end if end < length - 1 else 0


def cut_prompt(request: Request, tokens: int, hash_block_size: int) -> None:
    """Shorten a source's leg to the first `tokens` of its prompt, before it is scheduled.

    vLLM has no hook for this. Its own connectors edit the request in the same way.
    """
    assert request.prompt_token_ids is not None
    del request.prompt_token_ids[tokens:], request._all_token_ids[tokens:]
    # With some drafts, a block's hash covers the token after it.
    del request.block_hashes[(tokens - 1) // hash_block_size :]
    request.num_prompt_tokens = tokens
    request.max_tokens = 1  # A second step would advance the state while it is being read.
    request.update_block_hashes()


def is_plain_text(request: Request) -> bool:
    """Whether the prompt is token ids and nothing else, so that it can be cut anywhere."""
    return _has_only_token_ids(request) and not request.mm_features


def _can_stop_early(request: Request) -> bool:
    length, sampling = request.num_prompt_tokens, request.sampling_params
    places = (feature.mm_position for feature in request.mm_features)
    ends_in_media = any(place.offset + place.length >= length for place in places)
    scores_prompt = sampling is None or sampling.prompt_logprobs is not None
    return length > 1 and not ends_in_media and not scores_prompt


def _has_only_token_ids(request: Request) -> bool:
    """Prompt embeddings are never transferred, because there is no cheap way to compare them."""
    return request.prompt_token_ids is not None and request.prompt_embeds is None


@functools.lru_cache(maxsize=4096)
def _adapter(number: int, path: str) -> str:
    """Identify a LoRA adapter by its weights, because one name can stand for different weights on
    two engines, as in a rolling update.

    vLLM gives each loading a new `number`, so the folder is read again whenever vLLM reads it.
    """
    return sample_weights(Path(path)) if Path(path).is_dir() else path
