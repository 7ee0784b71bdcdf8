"""A stream broken at any event, and resumed, is the unbroken stream."""

import json

import pytest

from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.events import DONE
from kvrelay_sidecar.api.resumption import Resumption
from kvrelay_sidecar.api.routes import CHAT, COMPLETIONS, MESSAGES
from kvrelay_sidecar.api.transcript import Inexact, Transcript
from tests.sidecar import fake_model, rig
from tests.sidecar.fake_engine import FakeEngine, event
from tests.sidecar.rig import payloads, text_of

USAGE = {"include_usage": True}
REQUESTS = [
    {},
    {"max_tokens": 40, "logprobs": 1, "return_token_ids": True},
    {"max_tokens": 40, "stream_options": USAGE | {"continuous_usage_stats": True}},
    {"max_tokens": 40, "stop": "STOP", "logprobs": 1, "stream_options": USAGE},
    {"max_tokens": 40, "stop": ["never", "5 € S", "€ ST"], "stream_options": USAGE},
    {"max_tokens": 40, "stop": "P and 🙂", "return_token_ids": True},
    {"max_tokens": 40, "stop": "STOP", "include_stop_str_in_output": True},
    {"max_tokens": 70, "stop": "café", "min_tokens": 12, "stream_options": USAGE},
    {"max_tokens": 21, "stop": "STOP"},
    {"max_tokens": 40, "stop": "a stop string that is never written"},
]


async def detokenize(tokens):
    return fake_model.detokenize(tokens)


def request_for(route, fields):
    return (rig.MESSAGES if route is CHAT else rig.PROMPT) | {"stream": True} | fields


def transcript_of(route, request):
    return Transcript(route, Body.parse(json.dumps(request).encode()))


def run(engine, route, body):
    return list(engine.events(route.path, json.loads(body.encode()), "id"))


async def broken(route, request, first, second, after):
    """What the client gets when `first` is lost after some events and `second` takes over."""
    transcript = transcript_of(route, request)
    stream = transcript.record(b"".join(run(first, route, transcript.request())[:after]))
    transcript.catch_up()
    if transcript.finished:
        return stream + transcript.ending()
    resumption = await Resumption.of(transcript, detokenize)
    for arrived in run(second, route, resumption.request()):
        stream += await resumption.rewrite(arrived)
        if resumption.over:
            break
    return stream


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT], ids=["completions", "chat"])
@pytest.mark.parametrize("fields", REQUESTS, ids=str)
async def test_every_event_is_the_same_wherever_the_break(route, fields):
    request, first, second = request_for(route, fields), FakeEngine(), FakeEngine()
    plain = list(first.events(route.path, request, "id"))
    for after in range(1 + (route is CHAT), len(plain)):
        stream = await broken(route, request, first, second, after)
        assert payloads(stream) == payloads(b"".join(plain)), after
        assert stream.count(DONE) == 1


@pytest.mark.parametrize("fields", REQUESTS, ids=str)
async def test_events_of_several_tokens_add_up_to_the_same(fields):
    def totals(stream):
        choices = [choice for chunk in payloads(stream) for choice in chunk["choices"]]
        logprobs = [choice["logprobs"] for choice in choices if choice["logprobs"]]
        return (
            text_of(stream),
            [token for choice in choices for token in choice["token_ids"]],
            [offset for each in logprobs for offset in each["text_offset"]],
            (choices[-1]["finish_reason"], choices[-1]["stop_reason"]),
            payloads(stream)[-1].get("usage"),
        )

    request = request_for(COMPLETIONS, fields | {"return_token_ids": True})
    first, second = FakeEngine(), FakeEngine()
    first.tokens_per_event, second.tokens_per_event = 2, 5
    plain = list(first.events(COMPLETIONS.path, request, "id"))
    for after in range(1, len(plain)):
        stream = await broken(COMPLETIONS, request, first, second, after)
        assert totals(stream) == totals(b"".join(plain)), after


async def test_another_sample_in_mid_character_is_an_error_only_if_the_client_saw_the_first():
    first, second = FakeEngine(), FakeEngine()
    first.story, second.story = list("aé".encode()), list(b"ab")
    request = request_for(COMPLETIONS, {"max_tokens": 4})
    assert text_of(await broken(COMPLETIONS, request, first, second, 2)) == "abab"
    with pytest.raises(Inexact):
        await broken(COMPLETIONS, request | {"logprobs": 1}, first, second, 2)


async def test_text_that_does_not_match_its_tokens_is_not_continued():
    transcript = transcript_of(COMPLETIONS, rig.STREAM)
    sent = b"".join(run(FakeEngine(), COMPLETIONS, transcript.request())[:3])
    transcript.record(sent.replace(b'"text":"e"', b'"text":""'))
    transcript.catch_up()
    with pytest.raises(Inexact):
        await Resumption.of(transcript, detokenize)


async def test_a_stop_token_has_no_text_and_cached_tokens_stay_within_the_prompt():
    transcript = transcript_of(COMPLETIONS, rig.STREAM | {"stop": "xy"})
    transcript.record(b"".join(run(FakeEngine(), COMPLETIONS, transcript.request())[:3]))
    transcript.catch_up()
    resumption = await Resumption.of(transcript, detokenize)
    choice = {"text": ".", "token_ids": [46], "finish_reason": "stop", "stop_reason": 46}
    assert text_of(await resumption.rewrite(event({"choices": [choice]}))) == "e"
    usage = {"prompt_tokens_details": {"cached_tokens": 10}}
    (chunk,) = payloads(await resumption.rewrite(event({"choices": [], "usage": usage})))
    assert chunk["usage"]["prompt_tokens_details"]["cached_tokens"] == len("Tell me?")


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2},
        {"seed": 0},
        {"presence_penalty": 0.5},
        {"repetition_penalty": 1.1},
        {"bad_words": ["a"]},
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function"}]},
        {"echo": True},
        {"messages": [{"content": [{"type": "image_url", "image_url": {"url": "data:"}}]}]},
    ],
    ids=str,
)
def test_a_request_that_cannot_be_continued_is_sent_as_it_is(fields):
    transcript = transcript_of(CHAT, request_for(CHAT, fields))
    assert transcript.obstacle
    assert "return_token_ids" not in transcript.request().fields


def test_other_routes_and_parsed_output_cannot_be_continued():
    assert transcript_of(MESSAGES, request_for(CHAT, {})).obstacle
    transcript = transcript_of(CHAT, request_for(CHAT, {"frequency_penalty": 0, "n": 1}))
    assert not transcript.obstacle
    sent = b"".join(run(FakeEngine(), CHAT, transcript.request())[:2])
    transcript.record(sent.replace(b'{"content":"O"}', b'{"reasoning":"O"}'))
    transcript.catch_up()
    assert "parser" in transcript.obstacle
