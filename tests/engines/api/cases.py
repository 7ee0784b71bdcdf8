"""Requests for the differential test, each with the way that it must be served."""

import itertools
import random
from dataclasses import dataclass

from tests.engines.answers import token_ids

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

SPLIT, WHOLE, REJECTED = "disaggregated", "local", "rejected"

STREAM = {"stream": True}
USAGE = STREAM | {"stream_options": {"include_usage": True}}
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
JSON_SCHEMA = {"type": "json_schema", "json_schema": {"name": "paint", "schema": SCHEMA}}
TOOLS = [{"type": "function", "function": {"name": "paint", "parameters": SCHEMA}}]
NAMED_TOOL = {"type": "function", "function": {"name": "paint"}}
SHOWS_TOOLS = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgAB"
    "SK+kcQAAAABJRU5ErkJggg=="
)

_WORDS = ["the", "a", "river", "stone", "café", "walks", "under", "bright", "seven", "雨", "bell"]
_serial = itertools.count()


@dataclass
class Case:
    name: str
    path: str
    body: dict
    served: str = SPLIT
    transfers: int = 1


def text(words=300):
    return " ".join(random.Random(next(_serial)).choices(_WORDS, k=words))


def ids(count):
    return token_ids(count, next(_serial))


def request(path, content=None, **fields):
    turn = [{"role": "user", "content": content or text()}]
    base = {
        COMPLETIONS: {"prompt": turn[0]["content"], "max_tokens": 8},
        CHAT: {"messages": turn, "max_tokens": 8},
        RESPONSES: {"input": turn[0]["content"], "max_output_tokens": 16},
        MESSAGES: {"model": "tiny", "messages": turn, "max_tokens": 8},
    }[path]
    body = base | {"temperature": 0} | fields
    return {name: value for name, value in body.items() if value is not ...}


def case(name, path, served=SPLIT, **fields):
    prompt = fields.get("prompt")
    listed = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return Case(name, path, request(path, **fields), served, len(prompt) if listed else 1)


FIXED = [
    case("completion", COMPLETIONS, logprobs=1),
    case("completion streamed", COMPLETIONS, **STREAM),
    case("completion streamed with usage", COMPLETIONS, **USAGE),
    case("chat", CHAT, logprobs=True, top_logprobs=2),
    case("chat streamed with usage", CHAT, **USAGE),
    case("one token out", COMPLETIONS, max_tokens=1),
    case("the default length", COMPLETIONS, max_tokens=...),
    case("min_tokens", COMPLETIONS, min_tokens=6),
    case("max_completion_tokens", CHAT, max_tokens=..., max_completion_tokens=6),
    case("three samples", COMPLETIONS, temperature=0.8, n=3, seed=7),
    case("three samples streamed", CHAT, temperature=0.8, n=3, seed=7, **USAGE),
    case("two prompts", COMPLETIONS, prompt=[text(), text(420)]),
    case("two prompts streamed", COMPLETIONS, prompt=[text(), text(420)], logprobs=1, **USAGE),
    case(
        "lists of ids sampled", COMPLETIONS, prompt=[ids(300), ids(9)], n=2, temperature=1, seed=1
    ),
    case("a list of one", COMPLETIONS, prompt=[text()]),
    *(case(f"{n} ids", COMPLETIONS, prompt=ids(n)) for n in (1, 255, 256, 257)),
    case("stops at once", COMPLETIONS, allowed_token_ids=[500], stop_token_ids=[500]),
    case("echo", COMPLETIONS, echo=True),
    case("token ids returned", CHAT, return_token_ids=True, **STREAM),
    case("truncated", COMPLETIONS, prompt=ids(900), truncate_prompt_tokens=400),
    case("json schema", CHAT, max_tokens=24, response_format=JSON_SCHEMA),
    case("choice", COMPLETIONS, structured_outputs={"choice": ["yes", "no"]}),
    case("named tool", CHAT, max_tokens=24, tools=TOOLS, tool_choice=NAMED_TOOL),
    # This one must end by itself. How vLLM closes a call that is cut short depends on timing.
    case("named tool streamed", CHAT, max_tokens=99, tools=TOOLS, tool_choice=NAMED_TOOL, **STREAM),
    case("automatic tool", CHAT, tools=TOOLS, tool_choice="auto"),
    case(
        "tools in the prompt", CHAT, tools=TOOLS, tool_choice=NAMED_TOOL, chat_template=SHOWS_TOOLS
    ),
    case("adapter", COMPLETIONS, model="adapter", logprobs=1),
    case("an unknown field", COMPLETIONS, field_of_the_future={"a": [1]}),
    case("responses", RESPONSES),
    case("responses streamed", RESPONSES, **STREAM),
    case("responses with instructions", RESPONSES, instructions="Be brief.", store=False),
    case("messages", MESSAGES),
    case("messages streamed", MESSAGES, system="Be brief.", **STREAM),
    case("prompt log-probabilities", COMPLETIONS, WHOLE, prompt_logprobs=1),
    case("echo with log-probabilities", COMPLETIONS, WHOLE, echo=True, logprobs=1),
    case("beam search", COMPLETIONS, WHOLE, use_beam_search=True, n=2, max_tokens=3),
    case("too long", COMPLETIONS, REJECTED, prompt=ids(5000)),
    case("too long streamed", COMPLETIONS, REJECTED, prompt=ids(5000), **STREAM),
    case("no room to answer", COMPLETIONS, prompt=ids(4090), max_tokens=50),
    case("one of two too long", COMPLETIONS, REJECTED, prompt=[ids(300), ids(5000)], **STREAM),
    case("no prompts", COMPLETIONS, REJECTED, prompt=[]),
    case("bad temperature", COMPLETIONS, REJECTED, temperature=-1),
    case("bad type", CHAT, REJECTED, max_tokens="many"),
    case("no messages", CHAT, REJECTED, messages=...),
    case(
        "an image for a text model",
        CHAT,
        REJECTED,
        messages=[
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": PIXEL}}]}
        ],
    ),
    *(
        case(f"unknown model on {path}", path, REJECTED, model="absent")
        for path in (COMPLETIONS, CHAT, RESPONSES, MESSAGES)
    ),
]

_EVERYWHERE = [
    STREAM,
    {"model": "adapter"},
    {"cache_salt": "c2FsdA"},
]
_OPENAI = [
    {"temperature": 0.9, "seed": 11, "top_p": 0.9},
    {"presence_penalty": 0.7, "frequency_penalty": 0.4},
    {"repetition_penalty": 1.3},
    {"priority": -3},
    {"stop": ["e ", "ing"]},
    {"ignore_eos": True},
    {"logit_bias": {"500": 4}},
]
_CLASSIC = [
    USAGE,
    STREAM | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    {"n": 2, "temperature": 1, "seed": 5},
    {"min_tokens": 4},
    {"stop": ["a"], "include_stop_str_in_output": True},
    {"bad_words": ["the"]},
    {"return_token_ids": True},
    {"truncate_prompt_tokens": 200},
    {"response_format": JSON_SCHEMA},
]
_OPTIONS = {
    COMPLETIONS: [*_EVERYWHERE, *_OPENAI, *_CLASSIC, {"logprobs": 2}, {"echo": True}],
    CHAT: [*_EVERYWHERE, *_OPENAI, *_CLASSIC, {"logprobs": True}, {"tools": TOOLS}],
    RESPONSES: [*_EVERYWHERE, *_OPENAI, {"instructions": "Be brief."}],
    MESSAGES: [*_EVERYWHERE, {"stop_sequences": ["e "]}, {"system": "Be brief."}, {"top_k": 5}],
}


def generated(seed):
    rng = random.Random(seed)
    path = rng.choice([COMPLETIONS, COMPLETIONS, CHAT, CHAT, RESPONSES, MESSAGES])
    fields = {}
    for option in rng.sample(_OPTIONS[path], rng.randint(2, 4)):
        fields |= option
    if path == COMPLETIONS and rng.random() < 0.4:
        fields["prompt"] = [text(rng.randrange(150, 400)) for _ in range(rng.randint(2, 3))]
    served = WHOLE if fields.get("echo") and "logprobs" in fields else SPLIT
    return case(f"seed {seed}: {' '.join(fields)}", path, served, **fields)


GENERATED = [generated(seed) for seed in range(60)]
