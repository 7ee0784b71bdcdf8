"""Why a request runs on one engine, and which reasons for a failed attempt may mean a crash."""

from enum import StrEnum

from kvrelay.v1 import types_pb2 as types

LIKE_A_CRASH = (
    types.FAILURE_REASON_PREFILL_LOST,
    types.FAILURE_REASON_PREFILL_FAILED,
    types.FAILURE_REASON_LINK_FAILED,
    types.FAILURE_REASON_STALLED,
    types.FAILURE_REASON_LEASE_LAPSED,
    types.FAILURE_REASON_CHECKSUM_MISMATCH,
    types.FAILURE_REASON_PROMPT_MISMATCH,
)
"""An attempt can fail for one of these before anyone has noticed that its source crashed or hung.
A mismatch has another cause, but the source may still be computing the prompt when it is found."""


class LocalReason(StrEnum):
    """The values are public: they appear in `x-kvrelay-reason`, in spans and as metric labels.

    On the wire a reason is a plain string, since a peer of a newer release may know more of them.
    """

    # The control plane decides on these.
    SHORT_PROMPT = "short_prompt"
    """The prompt is shorter than the policy's `min_remote_tokens`."""
    CACHED_ON_DECODE = "cached_on_decode"
    """A decode instance has all but fewer than `min_remote_tokens` of the prompt in its cache."""
    FASTER_ALONE = "faster_alone"
    """One engine is predicted to cost less than any pair."""
    PACED = "paced"
    """Under objectives, an instance with streams computes the prompt between their tokens."""
    SPARE_PREFILL = "spare_prefill"
    """Under objectives, a prefill instance has more to spare for the answer than any other."""
    NO_PREFILL = "no_prefill"
    """No other ready instance of the model prefills."""
    NO_DECODE = "no_decode"
    """No ready instance of the model decodes, so a prefill instance answers."""
    INCOMPATIBLE = "incompatible"
    """No pair has both compatible KV caches and a common transport."""
    LINK_DOWN = "link_down"
    """The link of every compatible pair is out of use after repeated failures."""
    CHECK = "check"
    """`kvrelay check` ran its own prompt on one engine."""
    OTHER = "other"
    """A gateway gave a reason that is malformed, or one too many to become a metric label."""

    # The gateway decides on these.
    PROMPT_LOGPROBS = "prompt_logprobs"
    """The request wants the prompt's log-probabilities, which a transferred KV cache lacks."""
    BEAM_SEARCH = "beam_search"
    """The request sets `use_beam_search`."""
    MULTIMODAL = "multimodal"
    """The prompt holds files or `prompt_embeds` parts, or media that engines cannot exchange."""
    PROMPT_EMBEDS = "prompt_embeds"
    """The prompt is given as embeddings."""
    PROMPT_LIST = "prompt_list"
    """The request has a list of prompts that cannot be split into one request each."""
    TOO_LONG = "too_long"
    """The prompt is estimated at over twice `max_model_len`, so an engine is left to refuse it."""
    BATCH_ROUTE = "batch_route"
    """The request came to `/v1/chat/completions/batch`."""
    UNSPLIT_ROUTE = "unsplit_route"
    """The request came to a route that is never split, such as `/v1/embeddings`."""
    BACKGROUND_RESPONSE = "background_response"
    """The request to `/v1/responses` sets `background`."""
    CHAINED_RESPONSE = "chained_response"
    """The request has a `previous_response_id`, so it runs where that response is stored."""
    AUTO_TRUNCATION = "auto_truncation"
    """The request to `/v1/responses` sets `truncation` to "auto"."""
    BUILT_IN_TOOLS = "built_in_tools"
    """The request to `/v1/responses` has tools that the engine runs itself, over several turns."""
    DATA_PARALLEL_RESPONSE = "data_parallel_response"
    """The model has data-parallel instances, and on `/v1/responses` vLLM picks the rank itself."""
    HEAVY_BODY = "heavy_body"
    """The body has so many values that reading it may keep an engine's API server busy."""
    REPLAY_ONLY = "replay_only"
    """A stream broke after its last token, so an engine has only its last events left to write."""
    INVALID_REQUEST = "invalid_request"
    """The body is not a JSON object, so an engine is left to refuse it in vLLM's words."""
    UNKNOWN_MODEL = "unknown_model"
    """No instance has the model, so an engine is left to refuse the request in vLLM's words."""
    NO_CONTROL_PLANE = "no_control_plane"
    """The sidecar is not connected to a control plane."""
    SHUTTING_DOWN = "shutting_down"
    """The sidecar is shutting down and no other instance is left, so its own engine answers."""
