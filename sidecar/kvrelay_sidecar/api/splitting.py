"""Whether a request can be split into two legs, and what the prefill leg asks for."""

import re
from itertools import takewhile
from typing import Any

import msgspec
from msgspec import Raw

from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.routes import CHAT, CHAT_BATCH, COMPLETIONS, MESSAGES, RESPONSES, Route

MAX_PROMPTS = 1024
"""vLLM's default limit on a list of prompts."""
PROMPTS_AT_ONCE = 32
MAX_SHARED_BYTES = 256 << 10
"""The most that a list may have beside its prompts, since every leg gets a copy."""

BYTES_PER_TOKEN = 4
# An estimate is rough, so only one this many times the limit is taken to be past it.
_SURELY_TOO_LONG = 2
_PROMPT_FIELDS = ("prompt", "messages", "input", "instructions", "system", "tools", "documents")
_TOKEN_IDS = re.compile(rb"\[\s*\d")
ANY_TOKEN_IDS = re.compile(rb"[\[\s]+\d")
"""Matches a prompt of token ids, or a list of such prompts."""
_LIST = re.compile(rb"\[")
_TEXT = re.compile(rb'"[^"]')
_MEDIA = re.compile(
    rb'"(?:(?:image|audio|video)_(?:url|embeds|pil)|input_audio|prompt_embeds)"\s*:'
    rb'|"type"\s*:\s*"(?:image|input_image|input_file|document)"'
)
_MEDIA_PAYLOAD = re.compile(
    rb'"(?:url|data|file_data|(?:image|audio|video|prompt)_(?:url|embeds))"\s*:\s*'
    rb'(?:"[^"]*"|\{(?:[^{}"]|"[^"]*")*+\})'
)
# Decoding into this skips the rest of a longer list, where list[Raw] would build it all.
_LIST_HEAD = msgspec.defstruct(
    "ListHead", [(f"item{n}", Raw, Raw()) for n in range(MAX_PROMPTS + 1)], array_like=True
)

# These shape only the output. All else may shape the prompt, in this vLLM or a later one.
_OUTPUT_FIELDS = frozenset(
    {
        *("stream", "stream_options", "stream_interval", "n", "best_of", "echo"),
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens"),
        *("logprobs", "top_logprobs", "logprob_token_ids", "include"),
        *("return_token_ids", "return_prompt_text"),
        *("stop", "stop_sequences", "stop_token_ids", "repetition_detection"),
        *("response_format", "structured_outputs", "text", "thinking_token_budget"),
        *("allowed_token_ids", "bad_words", "logit_bias"),
        "seed",  # With one, vLLM's CPU runner crashes on any prompt of several chunks.
    }
)


class Demand(msgspec.Struct, frozen=True):
    """What a request asks of the cluster."""

    prompt_tokens: int
    local_reason: str


def demand(route: Route, body: Body, max_model_len: int | None) -> Demand:
    """No estimate is above `max_model_len`, or a queue would wait for room that no pool has."""
    tokens, reason = estimate_prompt_tokens(body), local_reason(route, body)
    if max_model_len is None:
        return Demand(tokens, reason)
    one_prompt = reason not in ("prompt_list", "batch_route")
    if tokens > _SURELY_TOO_LONG * max_model_len and one_prompt and not truncates(body):
        # The engine refuses it before it takes any blocks.
        return Demand(1, "too_long")
    return Demand(min(tokens, max_model_len), reason)


def local_reason(route: Route, body: Body) -> str:
    """Why the request must run on one engine, or "" if it can be split."""
    if route is CHAT_BATCH:
        return "batch_route"
    if body.get("use_beam_search"):
        return "beam_search"
    if _wants_prompt_logprobs(route, body):
        return "prompt_logprobs"
    if body.get("prompt_embeds"):
        return "prompt_embeds"
    if has_media(body):
        return "multimodal"
    if route is COMPLETIONS and len(prompts(body)) > 1:
        return "prompt_list"
    return _responses_reason(body) if route is RESPONSES else ""


def has_media(body: Body) -> bool:
    fields = body.fields
    return bool(
        _MEDIA.search(fields.get("messages", b"")) or _MEDIA.search(fields.get("input", b""))
    )


def prompts(body: Body) -> list[Raw]:
    """The items of a list of prompts, up to one past the limit. Anything else has none."""
    prompt = body.fields.get("prompt", b"")
    if not _LIST.match(prompt) or _TOKEN_IDS.match(prompt):
        return []
    try:
        head = msgspec.json.decode(prompt, type=_LIST_HEAD)
    except msgspec.DecodeError:
        return []
    return list(takewhile(len, msgspec.structs.astuple(head)))


def separable_prompts(body: Body) -> list[Raw]:
    """The prompts of a list that can have a transfer each, and be merged exactly."""
    items = prompts(body)
    if len(items) < 2:
        return []
    # vLLM checks every prompt before it sends a status, so a stream's must all start at once.
    limit = PROMPTS_AT_ONCE if body.get("stream") else MAX_PROMPTS
    shared = sum(len(name) + len(raw) for name, raw in body.fields.items() if name != "prompt")
    if len(items) > limit or shared > MAX_SHARED_BYTES:
        return []
    if local_reason(COMPLETIONS, body) != "prompt_list":
        return []
    # A mixed list is an error, and an empty prompt alone is not the same as one in a list.
    texts = all(_TEXT.match(item) for item in items)
    return items if texts or all(_TOKEN_IDS.match(item) for item in items) else []


def estimate_prompt_tokens(body: Body) -> int:
    prompt = body.fields.get("prompt", b"")
    if ANY_TOKEN_IDS.match(prompt):
        estimate = bytes(prompt).count(b",") + 1
    else:
        size = sum(len(body.fields.get(name, b"")) for name in _PROMPT_FIELDS)
        estimate = (size - _media_bytes(body)) // BYTES_PER_TOKEN + 1
    limit = body.integer("truncate_prompt_tokens") or 0
    return min(estimate, limit) if limit > 0 else estimate


def output_limit(route: Route, body: Body) -> int | None:
    """The most tokens that the request asks for, or None if it leaves that to the engine."""
    if route is RESPONSES:
        return body.integer("max_output_tokens")
    if route is CHAT and (limit := body.integer("max_completion_tokens")) is not None:
        return limit
    limit = body.integer("max_tokens")
    return 16 if limit is None and route is COMPLETIONS else limit


def prefill_body(route: Route, body: Body, max_model_len: int | None) -> Body:
    """A request for the same prompt and one unconstrained token."""
    leg = body.edited(drop=_OUTPUT_FIELDS)
    if route is RESPONSES:
        leg = leg.edited(max_output_tokens=1, store=False)
        return leg.edited(tool_choice="auto") if _forces_tool(body.get("tool_choice")) else leg
    leg = leg.edited(max_tokens=1)
    if route is MESSAGES:
        return _without_constraints(leg)
    if _forces_tool(body.get("tool_choice")):
        # Null renders the tools as before, and needs neither a grammar nor a parser.
        leg = leg.edited(tool_choice=None)
    if body.integer("truncate_prompt_tokens") == -1 and max_model_len:
        # -1 keeps as much as leaves room for the output, which on this leg is shorter.
        room = max_model_len - max(output_limit(route, body) or 0, 1)
        leg = leg.edited(truncate_prompt_tokens=room)
    return leg


def _media_bytes(body: Body) -> int:
    if not has_media(body):
        return 0
    return sum(
        payload.end() - payload.start()
        for name in ("messages", "input")
        for payload in _MEDIA_PAYLOAD.finditer(body.fields.get(name, b""))
    )


def truncates(body: Body) -> bool:
    return body.integer("truncate_prompt_tokens") is not None or body.text("truncation") == "auto"


def _wants_prompt_logprobs(route: Route, body: Body) -> bool:
    if body.get("prompt_logprobs") is not None:
        return True
    # With echo, vLLM takes them from `logprobs`, or in chat from `top_logprobs`, default 0.
    return bool(body.get("echo")) and (route is CHAT or body.get("logprobs") is not None)


def _responses_reason(body: Body) -> str:
    if body.get("background"):
        return "background_response"
    if body.get("previous_response_id"):
        return "chained_response"
    if body.get("truncation") not in (None, "disabled"):
        return "auto_truncation"
    tools = body.get("tools")
    if isinstance(tools, list) and any(_type_of(tool) != "function" for tool in tools):
        # The engine runs these itself, and would use one ticket for each turn's prompt.
        return "built_in_tools"
    return ""


def _without_constraints(leg: Body) -> Body:
    if _type_of(leg.get("tool_choice")) in ("any", "tool"):
        leg = leg.edited(tool_choice={"type": "auto"})
    if _type_of(leg.get("thinking")) == "enabled":
        # It sets only a budget, which must be below max_tokens.
        leg = leg.edited(drop=("thinking",))
    if config := Body.parse(bytes(leg.fields.get("output_config", b"null"))):
        leg = leg.edited(output_config=Raw(config.edited(format=None).encode()))
    return leg


def _forces_tool(choice: object) -> bool:
    return choice == "required" or _type_of(choice) == "function"


def _type_of(value: object) -> Any:
    return value.get("type") if isinstance(value, dict) else None
