"""Decides whether a request can be split into a prefill and a decode leg."""

from typing import Literal

import msgspec
from msgspec import Raw

from kvrelay_core.reasons import LocalReason
from kvrelay_sidecar.api.body import ANY_TOKEN_IDS, Body, type_of
from kvrelay_sidecar.api.media import Media, find_media
from kvrelay_sidecar.api.output import output_limit
from kvrelay_sidecar.api.prompt import (
    MAX_PROMPTS,
    are_alike,
    estimate_prompt_tokens,
    prompts,
    truncates,
)
from kvrelay_sidecar.api.routes import CHAT, CHAT_BATCH, COMPLETIONS, RESPONSES, Route

PROMPTS_AT_ONCE = 32
"""How many prompts of one request's list may run at the same time."""
MAX_SHARED_BYTES = 256 << 10
"""The most that a request with a list of prompts may have in its other fields, since every leg gets
a copy of those."""

_ROUGHNESS = 2
"""The estimate of a text's tokens may be off by this factor, either way."""

_ReasonIfAny = LocalReason | Literal[""]


class Demand(msgspec.Struct, frozen=True):
    """What the gateway tells the control plane about a request when it asks for a pairing."""

    prompt_tokens: int
    """An estimate, since gateways do not tokenize."""
    local_reason: _ReasonIfAny
    most_prompt_tokens: int = 0
    """The longest that the prompt is likely to be, which an engine's context must hold."""
    output_tokens: int | None = 0
    """The engine that answers must also hold this many. None if the request sets no limit."""
    has_media: bool = False


def demand(
    route: Route,
    body: Body,
    max_model_len: int | None,
    earlier_tokens: int = 0,
    media: Media | None = None,
) -> Demand:
    """Estimate the prompt's length, and find any reason to run it on one engine.

    The estimate is capped at `max_model_len`. A larger one could wait in the queue for more room
    than any block pool has. `earlier_tokens` are the output of a stream that is to be replayed.
    A caller that has found the body's `media` already saves a second search.
    """
    media = find_media(body) if media is None else media
    has_media = media.parts > 0
    reason = local_reason(route, body)
    if media.has_opaque_part and not reason:
        reason = LocalReason.MULTIMODAL
    text_tokens, media_tokens = estimate_prompt_tokens(body, media)
    # The estimate for media is too rough to rule out any engine.
    most = text_tokens * (1 if ANY_TOKEN_IDS.match(body.fields.get("prompt", b"")) else _ROUGHNESS)
    text_tokens += earlier_tokens
    if max_model_len is None:
        return Demand(text_tokens + media_tokens, reason, has_media=has_media)
    one_prompt = reason not in (LocalReason.PROMPT_LIST, LocalReason.BATCH_ROUTE)
    if text_tokens > _ROUGHNESS * max_model_len and one_prompt and not truncates(body):
        # The engine will refuse this prompt before allocating any blocks, so claim almost none.
        return Demand(1, LocalReason.TOO_LONG, most)
    tokens = min(text_tokens + media_tokens, max_model_len)
    return Demand(tokens, reason, most, output_limit(route, body), has_media)


def local_reason(route: Route, body: Body) -> _ReasonIfAny:
    """Which of its fields makes the request run on one engine, or "" if none does."""
    if body.is_heavy:
        return LocalReason.HEAVY_BODY
    if route is CHAT_BATCH:
        return LocalReason.BATCH_ROUTE
    if body.get("use_beam_search"):
        return LocalReason.BEAM_SEARCH
    if _wants_prompt_logprobs(route, body):
        return LocalReason.PROMPT_LOGPROBS
    if body.get("prompt_embeds"):
        return LocalReason.PROMPT_EMBEDS
    if route is COMPLETIONS and len(prompts(body)) > 1:
        return LocalReason.PROMPT_LIST
    return _responses_reason(body) if route is RESPONSES else ""


def separable_prompts(body: Body) -> list[Raw]:
    """The prompts of a list, if each can run as a request of its own, and otherwise none.

    They can only if their answers merge into exactly the answer that vLLM would give.
    """
    items = prompts(body)
    if len(items) < 2:
        return []
    # vLLM validates every prompt before it starts a stream, so all of them must start at once.
    limit = PROMPTS_AT_ONCE if body.get("stream") else MAX_PROMPTS
    shared = sum(len(name) + len(raw) for name, raw in body.fields.items() if name != "prompt")
    if len(items) > limit or shared > MAX_SHARED_BYTES:
        return []
    if local_reason(COMPLETIONS, body) != LocalReason.PROMPT_LIST:
        return []
    # vLLM refuses a mixed list, and treats an empty prompt in a list unlike one on its own.
    return items if are_alike(items) else []


def _wants_prompt_logprobs(route: Route, body: Body) -> bool:
    if body.get("prompt_logprobs") is not None:
        return True
    # With echo, vLLM computes them if `logprobs` is set. In chat it always does, by `top_logprobs`.
    return bool(body.get("echo")) and (route is CHAT or body.get("logprobs") is not None)


def _responses_reason(body: Body) -> _ReasonIfAny:
    if body.get("background"):
        return LocalReason.BACKGROUND_RESPONSE
    if body.get("previous_response_id"):
        return LocalReason.CHAINED_RESPONSE
    if body.get("truncation") not in (None, "disabled"):
        return LocalReason.AUTO_TRUNCATION
    tools = body.get("tools")
    if isinstance(tools, list) and any(type_of(tool) != "function" for tool in tools):
        # The engine runs such tools itself, and would reuse one ticket for every turn's prompt.
        return LocalReason.BUILT_IN_TOOLS
    return ""
