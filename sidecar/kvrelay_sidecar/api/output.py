"""How much output a request asks for, and how to turn it into a prefill leg of one token."""

from msgspec import Raw

from kvrelay_sidecar.api.body import Body, type_of
from kvrelay_sidecar.api.routes import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Route

_OUTPUT_FIELDS = frozenset(
    {
        *("stream", "stream_options", "stream_interval", "n", "best_of", "echo"),
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens"),
        *("logprobs", "top_logprobs", "logprob_token_ids", "include"),
        *("return_token_ids", "return_prompt_text"),
        *("stop", "stop_sequences", "stop_token_ids", "repetition_detection"),
        *("response_format", "structured_outputs", "text", "thinking_token_budget"),
        *("allowed_token_ids", "bad_words", "logit_bias"),
        "seed",  # With a seed, vLLM's CPU runner crashes on any prompt of several chunks.
    }
)
"""The fields that affect only the output, which the prefill leg drops. Any other field may affect
the prompt, in this vLLM release or a later one, and is kept."""


def output_limit(route: Route, body: Body) -> int | None:
    """The most tokens that the request asks for, or None if it leaves that to the engine."""
    if route is RESPONSES:
        return body.integer("max_output_tokens")
    if route is CHAT and (limit := body.integer("max_completion_tokens")) is not None:
        return limit
    limit = body.integer("max_tokens")
    return 16 if limit is None and route is COMPLETIONS else limit


def prefill_body(route: Route, body: Body) -> Body:
    """A request for the same prompt and one unconstrained token."""
    leg = body.edited(drop=_OUTPUT_FIELDS)
    if route is RESPONSES:
        leg = leg.edited(max_output_tokens=1, store=False)
        return leg.edited(tool_choice="auto") if _forces_tool(body.get("tool_choice")) else leg
    leg = leg.edited(max_tokens=1)
    if route is MESSAGES:
        return _without_constraints(leg)
    if _forces_tool(body.get("tool_choice")):
        # With null, the prompt still shows the tools, but no grammar or parser is needed.
        leg = leg.edited(tool_choice=None)
    return leg


def _without_constraints(leg: Body) -> Body:
    """Remove what constrains the output of a request to `/v1/messages`."""
    if type_of(leg.get("tool_choice")) in ("any", "tool"):
        leg = leg.edited(tool_choice={"type": "auto"})
    if type_of(leg.get("thinking")) == "enabled":
        # This field only sets a budget, which vLLM would refuse for not being below max_tokens.
        leg = leg.edited(drop=("thinking",))
    if config := Body.parse(bytes(leg.fields.get("output_config", b"null"))):
        leg = leg.edited(output_config=Raw(config.edited(format=None).encode()))
    return leg


def _forces_tool(choice: object) -> bool:
    return choice == "required" or type_of(choice) == "function"
