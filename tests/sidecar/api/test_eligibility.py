"""Which requests are split, and what their prefill legs ask for."""

import json

import pytest

from kvrelay_sidecar.api import eligibility
from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.media import TYPICAL_TOKENS, Media, find_media
from kvrelay_sidecar.api.output import prefill_body
from kvrelay_sidecar.api.prompt import estimate_prompt_tokens
from kvrelay_sidecar.api.routes import CHAT, COMPLETIONS, MESSAGES, RESPONSES

IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}]
TOOLS = {"tools": [{"type": "function", "function": {"name": "pick"}}]}


def body(fields):
    return Body.parse(json.dumps(fields).encode())


@pytest.mark.parametrize(
    "route, fields, reason",
    [
        (COMPLETIONS, {"prompt": "a", "n": 3, "echo": True, "seed": 1}, ""),
        (COMPLETIONS, {"prompt": [1, 2, 3]}, ""),
        (COMPLETIONS, {"prompt": [[1, 2, 3]]}, ""),
        (COMPLETIONS, {"prompt": ["a", "b"]}, "prompt_list"),
        (COMPLETIONS, {"echo": True, "logprobs": 0}, "prompt_logprobs"),
        (COMPLETIONS, {"prompt_embeds": "AAAA"}, "prompt_embeds"),
        (CHAT, {"echo": True}, "prompt_logprobs"),
        (CHAT, {"use_beam_search": True}, "beam_search"),
        (CHAT, {"messages": IMAGE}, ""),
        (CHAT, {"messages": [{"content": [{"prompt_embeds": "AAAA"}]}]}, "multimodal"),
        (CHAT, {"messages": [{"content": json.dumps(IMAGE)}]}, ""),
        (MESSAGES, {"messages": [{"content": [{"type": "document"}]}]}, "multimodal"),
        (RESPONSES, {"truncation": "disabled"} | TOOLS, ""),
        (RESPONSES, {"truncation": "auto"}, "auto_truncation"),
        (RESPONSES, {"background": True}, "background_response"),
        (RESPONSES, {"tools": [{"type": "code_interpreter"}]}, "built_in_tools"),
    ],
)
def test_local_reasons(route, fields, reason):
    assert eligibility.demand(route, body(fields), None).local_reason == reason


@pytest.mark.parametrize(
    "route, fields, leg",
    [
        (
            CHAT,
            {"max_completion_tokens": 9, "min_tokens": 5, "n": 3, "stream": True, "stop": "a"}
            | {"stream_options": {}, "logprobs": True, "response_format": {}, "cache_salt": "s"},
            {"max_tokens": 1, "cache_salt": "s"},
        ),
        (CHAT, TOOLS | {"tool_choice": "required"}, TOOLS | {"tool_choice": None, "max_tokens": 1}),
        (CHAT, TOOLS | {"tool_choice": "none"}, TOOLS | {"tool_choice": "none", "max_tokens": 1}),
        (
            COMPLETIONS,
            {"truncate_prompt_tokens": -1},
            {"truncate_prompt_tokens": -1, "max_tokens": 1},
        ),
        (RESPONSES, {"text": {}, "store": True}, {"max_output_tokens": 1, "store": False}),
        (
            MESSAGES,
            {"thinking": {"type": "enabled"}, "output_config": {"effort": "low", "format": {}}},
            {"max_tokens": 1, "output_config": {"effort": "low", "format": None}},
        ),
    ],
)
def test_the_prefill_leg_keeps_only_what_shapes_the_prompt(route, fields, leg):
    assert json.loads(prefill_body(route, body(fields)).encode()) == leg


@pytest.mark.parametrize(
    "fields, count",
    [
        ({"prompt": ["a", "b"]}, 2),
        ({"prompt": ["a", [1]]}, 0),
        ({"prompt": ["a", ""]}, 0),
        ({"prompt": ["a", "b"], "prompt_logprobs": 1}, 0),
        ({"prompt": ["a"] * 33}, 33),
        ({"prompt": ["a"] * 33, "stream": True}, 0),
        ({"prompt": ["a"] * 1025}, 0),
    ],
)
def test_a_list_is_separated_only_if_the_merge_is_exact(fields, count):
    assert len(eligibility.separable_prompts(body(fields))) == count


@pytest.mark.parametrize(
    "fields, tokens",
    [
        ({"prompt": list(range(257))}, 257),
        ({"prompt": "x" * 397}, 100),
        ({"prompt": "x" * 397, "truncate_prompt_tokens": 7}, 7),
    ],
)
def test_the_prompts_length(fields, tokens):
    assert estimate_prompt_tokens(body(fields)) == (tokens, 0)


PAYLOAD = "A" * 100_000


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PAYLOAD}"}},
        {"type": "input_image", "image_url": f"data:image/png;base64,{PAYLOAD}"},
        {"type": "input_audio", "input_audio": {"data": PAYLOAD, "format": "wav"}},
        {"type": "image", "source": {"type": "base64", "data": PAYLOAD}},
        {"type": "image_embeds", "image_embeds": {"image_grid_thw": PAYLOAD}},
    ],
)
def test_media_counts_by_the_item_and_not_by_its_size(part):
    content = [part, {"type": "text", "text": "x" * 400}, part]
    demand = eligibility.demand(CHAT, body({"messages": [{"content": content}]}), 10_000)
    each = TYPICAL_TOKENS["audio" if "audio" in part["type"] else "image"]
    assert demand.has_media and not demand.local_reason
    assert 100 < demand.prompt_tokens - 2 * each < 170


@pytest.mark.parametrize("part", [{"type": "input_file"}, {"prompt_embeds": "AAAA"}])
def test_a_file_among_media_keeps_the_request_on_one_engine(part):
    chat = body({"messages": [{"content": [{"type": "image"}, part]}]})
    assert find_media(chat) == Media(2, TYPICAL_TOKENS["image"], has_opaque_part=True)
    assert eligibility.demand(CHAT, chat, 10_000).local_reason == "multimodal"


def test_the_estimate_for_media_rules_out_no_engine():
    content = [{"video_url": {"url": "data:"}}] * 3
    demand = eligibility.demand(CHAT, body({"messages": [{"content": content}]}), 1000)
    assert (demand.prompt_tokens, demand.local_reason) == (1000, "")
    assert demand.most_prompt_tokens < 100


@pytest.mark.parametrize(
    "route, fields, tokens, reason",
    [
        (COMPLETIONS, {"prompt": [1] * 200}, 100, ""),
        (COMPLETIONS, {"prompt": [1] * 201}, 1, "too_long"),
        (COMPLETIONS, {"prompt": PAYLOAD, "truncate_prompt_tokens": -1}, 100, ""),
        (COMPLETIONS, {"prompt": ["some words"] * 500}, 100, "prompt_list"),
        (RESPONSES, {"input": PAYLOAD, "truncation": "auto"}, 100, "auto_truncation"),
    ],
)
def test_no_demand_is_above_the_models_limit(route, fields, tokens, reason):
    demand = eligibility.demand(route, body(fields), 100)
    assert (demand.prompt_tokens, demand.local_reason) == (tokens, reason)


def test_a_list_with_large_other_fields_stays_whole():
    fields = {"prompt": ["a" * eligibility.MAX_SHARED_BYTES, "b"]}
    assert len(eligibility.separable_prompts(body(fields))) == 2
    assert not eligibility.separable_prompts(body(fields | {"user": fields["prompt"][0]}))
