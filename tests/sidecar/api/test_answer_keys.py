"""An answer's keys are those by which the conversation's next turn looks for it."""

import json
from bisect import bisect_right

import pytest

from kvrelay.v1.cluster_pb2 import Directory as Change
from kvrelay.v1.cluster_pb2 import Model, Peer
from kvrelay_sidecar.api import eligibility
from kvrelay_sidecar.api.answer_reader import AnswerReader
from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.prefixes import key_prompt, piece_ends
from kvrelay_sidecar.api.routes import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from kvrelay_sidecar.api.transcript import Transcript
from kvrelay_sidecar.cluster.directory import Directory
from tests.sidecar.fake_engine import DONE, event
from tests.sidecar.fake_model import generate, tokenize
from tests.sidecar.rig import payloads, until

ASKED = {"role": "user", "content": " ".join(f"wörd{n}" for n in range(200))}
WORDS = [f' "sätz"{n}\n' for n in range(120)]
SAID, THOUGHT = "".join(WORDS), "Let me see."
HEAD = {"id": "a", "object": "chunk", "created": 1, "model": "m"}
CALL = {"id": "c", "type": "function", "function": {"name": "ls", "arguments": '{"a": 1}'}}
USE = {"type": "tool_use", "id": "c", "name": "ls", "input": {"a": 1}}
CALLED = {"type": "function_call", "call_id": "c", "name": "ls", "arguments": '{"a": 1}'}
THINKING = {"type": "thinking", "thinking": THOUGHT, "signature": "s"}
REASONING = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": THOUGHT}]}


def keyed(route, fields, model="m"):
    body = Body.parse(json.dumps(fields).encode())
    return key_prompt(route, body, model, eligibility.demand(route, body, None))


def answer_keys(route, fields, answer):
    """`answer` is a list of events, or a whole answer's JSON."""
    streams = isinstance(answer, list)
    transcript = Transcript(route, Body.parse(json.dumps(fields | {"stream": streams}).encode()))
    reader = AnswerReader(transcript)
    for arrived in answer if streams else ():
        reader.take_events(transcript.record(arrived))
    if not streams:
        reader.take_whole(json.dumps(answer).encode())
    said = reader.said()
    return keyed(route, fields).answer_keys(*said) if said else []


def found_at(keys, route, fields, model="m"):
    """The share of this prompt that the keys make an engine seem to hold."""
    prefix = keyed(route, fields, model).prefix
    ends = [end for key, end in zip(prefix.keys, prefix.end_tokens, strict=True) if key in keys]
    return max(ends, default=0) / prefix.prompt_tokens


def chunks(*choices):
    return [*(event(HEAD | {"choices": [{"index": 0} | choice]}) for choice in choices), DONE]


def named(kind, **fields):
    return event({"type": kind, **fields}, kind)


def chat_stream(*, parsed):
    deltas = [{"content": word} for word in WORDS]
    if parsed:
        deltas = [{"reasoning": THOUGHT}, *deltas, {"content": None, "tool_calls": [CALL]}]
    opening = {"delta": {"role": "assistant", "content": ""}}
    return chunks(opening, *({"delta": delta, "token_ids": [7]} for delta in deltas))


def block_delta(kind, **fields):
    return named("content_block_delta", index=0, delta={"type": kind, **fields})


def message_item(text):
    return {"type": "message", "role": "assistant", "content": [output_text(text)]}


def output_text(text):
    return {"type": "output_text", "text": text, "annotations": []}


MESSAGES_STREAM = [
    named("message_start", message={"content": [], "usage": {"output_tokens": 0}}),
    block_delta("thinking_delta", thinking=THOUGHT),
    named("content_block_start", content_block={"type": "text", "text": ""}),
    *(block_delta("text_delta", text=word) for word in WORDS),
    block_delta("input_json_delta", partial_json='{"a": 1}'),
    named("message_delta", delta={"stop_reason": "tool_use"}, usage={"output_tokens": 130}),
    named("message_stop"),
]
RESPONSES_STREAM = [
    named("response.created", response={"output": []}),
    named("response.reasoning_text.delta", delta=THOUGHT),
    *(named("response.output_text.delta", delta=word) for word in WORDS),
    named("response.output_text.done", text=SAID),
    named("response.output_item.done", item=message_item(SAID)),
    named("response.function_call_arguments.delta", delta='{"a": 1}'),
    named("response.completed", response={"output": [REASONING, message_item(SAID), CALLED]}),
]
WHOLE_CHAT = {"role": "assistant", "content": SAID, "reasoning": THOUGHT, "tool_calls": [CALL]}
TOOLS = {"tools": [{"type": "function", "name": "ls"}]}


def chat_turns(text):
    result = {"role": "tool", "tool_call_id": "c", "content": "ok"}
    yield [{"role": "assistant", "content": text}, {"role": "user", "content": "And?"}]
    yield [WHOLE_CHAT | {"content": [{"type": "text", "text": text.strip()}]}, result]


def messages_turns(text):
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c"}]}
    yield [{"role": "assistant", "content": text}, {"role": "user", "content": "And?"}]
    yield [
        {"role": "assistant", "content": [THINKING, {"type": "text", "text": text}, USE]},
        result,
    ]


def responses_turns(text):
    result = {"type": "function_call_output", "call_id": "c", "output": "ok"}
    yield [{"role": "assistant", "content": text}, {"role": "user", "content": "And?"}]
    yield [REASONING, message_item(text) | {"id": "m", "status": "completed"}, CALLED, result]


CHATS = {
    "plain chat stream": (CHAT, {}, chat_stream(parsed=False), chat_turns),
    "chat stream": (CHAT, TOOLS, chat_stream(parsed=True), chat_turns),
    "whole chat": (
        CHAT,
        TOOLS,
        {"choices": [{"index": 0, "message": WHOLE_CHAT}], "usage": {"completion_tokens": 130}},
        chat_turns,
    ),
    "messages stream": (MESSAGES, TOOLS | {"system": "Hi."}, MESSAGES_STREAM, messages_turns),
    "whole message": (
        MESSAGES,
        TOOLS,
        {
            "type": "message",
            "content": [THINKING, {"type": "text", "text": SAID}, USE],
            "usage": {"output_tokens": 130},
        },
        messages_turns,
    ),
    "responses stream": (RESPONSES, {"instructions": "Hi."}, RESPONSES_STREAM, responses_turns),
    "whole response": (
        RESPONSES,
        TOOLS,
        {"output": [REASONING, message_item(SAID), CALLED], "usage": {"output_tokens": 130}},
        responses_turns,
    ),
}


@pytest.mark.parametrize("history", [0, 2])
@pytest.mark.parametrize("case", CHATS)
def test_a_chats_next_turn_finds_the_answer_however_it_is_sent_back(case, history):
    route, settings, answer, next_turns = CHATS[case]
    name = "input" if route is RESPONSES else "messages"
    before = [ASKED, *(item for _ in range(history) for item in [*next_turns("Earlier.")][1])]
    keys = answer_keys(route, settings | {name: before}, answer)
    for turn, edited in zip(next_turns(SAID), next_turns(SAID.replace("7", "8")), strict=True):
        following = settings | {name: [*before, *turn]}
        assert found_at(keys, route, following) > 0.95
        assert not found_at(keys, route, settings | {name: [*before, *edited]})
        assert not found_at(keys, route, settings | {name: [ASKED, *before, *turn]})
        assert not found_at(keys, route, following | {"cache_salt": "another"})
        assert not found_at(keys, route, following, "adapter")


@pytest.mark.parametrize("form", ["stream", "seeded stream", "whole"])
@pytest.mark.parametrize("prompt", [ASKED["content"], [*range(1000, 1300)], [*range(256)]])
def test_a_completions_next_turn_finds_the_answer(prompt, form):
    ids = [*range(360)]
    said, new = (SAID, "And?") if isinstance(prompt, str) else (ids, [5])
    fields = {"prompt": prompt}
    answer = chunks(*({"text": w, "token_ids": ids[3 * n :][:3]} for n, w in enumerate(WORDS)))
    if form == "seeded stream":
        fields |= {"seed": 1, "return_token_ids": True}
    elif form == "whole":
        choice = {"index": 0, "text": SAID, "token_ids": ids}
        answer = {"choices": [choice], "usage": {"completion_tokens": len(ids)}}
    keys, following = answer_keys(COMPLETIONS, fields, answer), {"prompt": prompt + said + new}

    earlier, later = (keyed(COMPLETIONS, turn).prefix.keys for turn in (fields, following))
    assert keys == later[len(earlier) :] and len(keys) >= 5
    assert not found_at(keys, COMPLETIONS, {"prompt": prompt + new + said})
    assert not found_at(keys, COMPLETIONS, following | {"cache_salt": "another"})
    assert not found_at(keys, COMPLETIONS, following, "adapter")


@pytest.mark.parametrize(
    "fields, answer",
    [
        ({}, chunks(*[{"text": SAID, "token_ids": [1]}] * 15)),
        ({"seed": 1}, chunks(*[{"text": SAID}] * 15)),
        ({"seed": 1}, chunks(*[{"text": SAID}] * 20, {"text": 5})),
        ({}, {"choices": [{"text": SAID}], "usage": {"completion_tokens": 15}}),
        ({}, {"choices": "of a later vLLM"}),
        ({"prompt": [*range(99)], "seed": 1}, chunks(*({"text": word} for word in WORDS))),
    ],
)
def test_an_answer_that_is_short_or_unreadable_or_lacks_its_ids_has_no_keys(fields, answer):
    assert answer_keys(COMPLETIONS, {"prompt": ASKED["content"]} | fields, answer) == []


def test_only_the_first_choice_is_keyed():
    fields = {"prompt": ASKED["content"], "n": 2}
    both = [{"index": n, "text": word * (n + 1)} for word in WORDS for n in (1, 0)]
    keys = answer_keys(COMPLETIONS, fields, chunks(*both))
    assert found_at(keys, COMPLETIONS, {"prompt": ASKED["content"] + SAID}) > 0.7


def shared(earlier, later):
    return max(set(piece_ends(earlier)) & set(piece_ends(later)), default=0)


@pytest.mark.parametrize("length", [64, 700, 1025, 4095, 9999, 97_000, 131_071, 500_000])
def test_how_exactly_a_later_prompt_finds_an_earlier_one(length):
    """Beyond what the cuts promise, the last piece, of up to 64 tokens, is always lost."""
    for new in (0, 1, 63, 500, 742, 1023, 4100, 33_000, 260_000):
        assert length - shared(length, length + new) < max(64, new / 4 + 64)
    for other in (length + 1, 2 * length, 1 << 20):
        for common in (length // 3, length * 7 // 8, length):
            cuts = sorted(set(piece_ends(length)) & set(piece_ends(other)))
            found = ([0, *cuts])[bisect_right(cuts, common)]
            assert common - found < max(64, common / 8 + 1)


def test_a_models_aliases_share_keys_and_its_adapters_do_not():
    def serving(name, *models):
        parents = {"lora": "big", "other-lora": "big"}
        cards = [Model(name=n, card_json=json.dumps({"parent": parents.get(n)})) for n in models]
        return Peer(id=name, models=cards)

    directory = Directory(serving("own", "big", "alias", "lora"), float)
    peers = [serving("d", "alias", "big", "other-lora"), serving("e", "small")]
    directory.apply(0, Change(peers=peers), 0)
    assert len({directory.cache_name(name) for name in ("", "big", "alias")}) == 1
    apart = ("big", "lora", "other-lora", "small", "unknown")
    assert len(set(map(directory.cache_name, apart))) == len(apart)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_control_plane_is_told_an_answers_keys_and_the_client_sees_no_ids(rig, stream):
    (d,) = await rig.start("d")
    prompt = tokenize("a" * 99 + "?")
    output = [step.ids[0] for step in generate(prompt, {}, 200)]
    result = await d.post({"prompt": prompt, "max_tokens": 200, "stream": stream})

    (finished,) = await until(lambda: rig.control.got("request_finished"))
    following = keyed(COMPLETIONS, {"prompt": prompt + output}, "story").prefix
    assert finished.answer_keys == following.keys[1:] and following.end_tokens[-1] == 256
    answers = payloads(result.body) if stream else [result.json]
    assert {answer["choices"][0]["token_ids"] for answer in answers} == {None}


async def test_a_stream_that_was_continued_is_keyed_as_a_whole(rig):
    d1, d2 = await rig.start("d1", "d2")
    d1.engine.fail("cut", after=20)
    asked = [{"role": "user", "content": "a" * 300 + "?"}]
    result = await d2.post({"messages": asked, "max_tokens": 60, "stream": True}, CHAT.path)

    await until(lambda: len(rig.control.got("request_finished")) == 2)
    broken, whole = rig.control.got("request_finished")
    following = {"messages": [*asked, {"role": "assistant", "content": result.text}, ASKED]}
    assert not broken.answer_keys and found_at(whole.answer_keys, CHAT, following, "story")
    first, second = rig.control.got("pair")
    assert first.prefix.keys and first.prefix.keys == second.prefix.keys
