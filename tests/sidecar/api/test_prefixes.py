"""Which prompts share prefix keys, and where the keys go."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay_core.engine_config import PrefixKeys
from kvrelay_sidecar.api import eligibility
from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.media import TYPICAL_TOKENS
from kvrelay_sidecar.api.prefixes import key_prompt
from kvrelay_sidecar.api.routes import CHAT, CHAT_BATCH, COMPLETIONS, MESSAGES, RESPONSES
from tests.sidecar.rig import PROMPT, until

TEXT = " ".join(f"wörd{n}" for n in range(200))
SYSTEM = {"role": "system", "content": "Be brief."}
ASKED = {"role": "user", "content": TEXT}
LATER = [{"role": "assistant", "content": TEXT[::-1]}, {"role": "user", "content": "And?"}]
TURN = {"messages": [SYSTEM, ASKED]}
TOOL = {"type": "function", "function": {"name": "pick", "description": TEXT}}


def prefix(route, fields, model="m", limit=None, **json_options):
    body = Body.parse(json.dumps(fields, **json_options).encode())
    keyed = key_prompt(route, body, model, eligibility.demand(route, body, limit))
    return keyed and keyed.prefix


def keys(*args, **options):
    return prefix(*args, **options).keys


def blocks(text, kind="text", **more):
    return [{"type": kind, "text": text, **more}]


@pytest.mark.parametrize(
    "route, first, second",
    [
        (COMPLETIONS, {"prompt": TEXT}, {"prompt": [TEXT * 2], "temperature": 0, "user": "u"}),
        (COMPLETIONS, {"prompt": [*range(200)]}, {"prompt": [[*range(999)]], "stream": True}),
        (CHAT, TURN, {"messages": [SYSTEM, ASKED | {"name": None}, *LATER], "max_tokens": 3}),
        (CHAT, TURN | {"tools": [TOOL]}, {"tools": [TOOL], "messages": [SYSTEM, ASKED, *LATER]}),
        (
            MESSAGES,
            {
                "system": blocks("x-anthropic-billing-header: 1") + blocks("Be brief."),
                "messages": [ASKED | {"content": blocks(TEXT, cache_control={"type": "x"})}],
                "tools": [TOOL | {"cache_control": {"type": "x"}}],
            },
            {"system": "Be brief.", "messages": [ASKED, *LATER], "tools": [TOOL]},
        ),
        (
            RESPONSES,
            {"instructions": "Be brief.", "input": TEXT},
            {"input": [SYSTEM, ASKED | {"content": blocks(TEXT, "input_text"), "id": "a"}, *LATER]},
        ),
    ],
)
def test_a_longer_prompt_begins_with_the_keys_of_a_shorter_however_it_is_written(
    route, first, second
):
    short = keys(route, first, separators=(",", ":"), ensure_ascii=False)
    long = keys(route, second, indent=2, sort_keys=True)
    assert 2 < len(short) < len(long)
    assert long[: len(short)] == short


def test_prompts_share_the_keys_before_their_first_difference_and_none_after():
    ids = [*range(640)]
    ours, theirs = (keys(COMPLETIONS, {"prompt": p}) for p in (ids, [*ids[:255], 0, *ids[256:]]))
    assert set(ours) & set(theirs) == set(ours[:3])


@pytest.mark.parametrize(
    "change",
    [
        {"cache_salt": "another"},
        {"cache_salt": None},
        {"tools": [TOOL]},
        {"tool_choice": "none"},
        {"tool_choice": {"type": "none"}},
        {"documents": [{"text": "a"}]},
        {"chat_template": "{{ messages }}"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "low"},
        {"add_special_tokens": True},
        {"messages": [SYSTEM | {"content": "Be verbose."}, ASKED]},
        {"messages": [SYSTEM, ASKED | {"role": "assistant"}]},
    ],
)
def test_what_changes_the_start_of_the_rendered_prompt_changes_every_key(change):
    salted = TURN | {"cache_salt": "one"}
    assert set(keys(CHAT, salted)).isdisjoint(keys(CHAT, salted | change))


def test_models_kinds_of_prompt_and_images_are_kept_apart():
    def showing(url):
        image = {"type": "image_url", "image_url": {"url": url * 10_000}}
        return {"messages": [{"role": "user", "content": [image, *blocks(TEXT)]}]}

    groups = [keys(CHAT, TURN), keys(CHAT, TURN, "adapter"), keys(COMPLETIONS, {"prompt": TEXT})]
    groups += [keys(CHAT, showing("a")), keys(CHAT, showing("b"))]
    assert len(set().union(*groups)) == sum(map(len, groups))
    assert len(groups[-1]) > len(groups[0])


def test_an_image_takes_the_room_of_its_tokens_in_the_keys():
    def asking(question):
        image = {"type": "image_url", "image_url": {"url": "data:"}}
        return keys(CHAT, {"messages": [{"role": "user", "content": [image, *blocks(question)]}]})

    shared = set(asking("What? " * 200)) & set(asking("Who? " * 200))
    assert len(shared) == TYPICAL_TOKENS["image"] // 64


def test_pieces_end_on_the_scale_of_the_estimate():
    assert prefix(COMPLETIONS, {"prompt": [7] * 200}).end_tokens == [64, 128, 192]
    escaped = prefix(COMPLETIONS, {"prompt": "é" * 512})
    assert escaped.end_tokens == [escaped.prompt_tokens * n // 4 for n in (1, 2, 3, 4)]
    assert prefix(COMPLETIONS, {"prompt": "a" * 1024}, limit=200).end_tokens == [50, 100, 150, 200]


@pytest.mark.parametrize(
    "route, fields",
    [
        (COMPLETIONS, {"prompt": "a" * 255}),
        (COMPLETIONS, {"prompt": [1] * 63}),
        (COMPLETIONS, {"prompt": [TEXT, TEXT]}),
        (COMPLETIONS, {"prompt": TEXT + "\ud800"}),
        (COMPLETIONS, {"prompt": TEXT, "truncate_prompt_tokens": 100}),
        (CHAT, TURN | {"prompt_logprobs": 0}),
        (CHAT, {"messages": [SYSTEM] * 40_000}),
        (CHAT_BATCH, {"messages": [[ASKED]]}),
    ],
)
def test_a_prompt_that_is_short_or_has_no_one_beginning_has_no_keys(route, fields):
    assert prefix(route, fields) is None


def test_a_huge_prompt_has_few_keys():
    assert len(keys(COMPLETIONS, {"prompt": "a" * (5 << 20)})) == 136


def test_the_next_turn_of_a_long_chat_has_the_last_key_of_the_one_before():
    history = [ASKED, *LATER] * 30
    first = prefix(CHAT, {"messages": history})
    assert first.keys[-1] in keys(CHAT, {"messages": [*history, ASKED | {"content": "a" * 1500}]})
    assert first.prompt_tokens - first.end_tokens[-1] < 100


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([COMPLETIONS, CHAT, MESSAGES, RESPONSES]),
    st.recursive(
        st.none() | st.floats() | st.integers() | st.sampled_from(["text", "image", TEXT]),
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(st.sampled_from(["role", "content", "type", "text"]), inner)
        ),
        max_leaves=5,
    ),
)
def test_any_json_gives_keys_that_a_connector_takes_or_none(route, value):
    fields = dict.fromkeys(("prompt", "messages", "input", "system", "tools"), value)
    if found := prefix(route, fields | {"documents": TEXT}):
        assert PrefixKeys.from_params(found.to_params()) == found
        assert found.end_tokens == sorted(found.end_tokens)
        assert found.end_tokens[-1] <= found.prompt_tokens


@pytest.mark.slow
def test_another_process_gives_the_same_keys():
    code = f"from {__name__} import *; print(keys(CHAT, TURN | {{'tools': [TOOL]}}))"
    env = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=env)
    assert json.loads(printed) == keys(CHAT, TURN | {"tools": [TOOL]})


async def test_the_control_plane_and_every_leg_get_our_keys_and_never_a_clients(rig):
    p, d = await rig.start("p", "d")
    forged = {"kv_transfer_params": PrefixKeys([1], [1], 1).to_params()}
    body = {"prompt": [*range(32, 162)]}
    expected = prefix(COMPLETIONS, body, "story")
    await d.post(body | forged)
    await until(lambda: p.engine.seen)
    await d.post(PROMPT | forged)
    await rig.lose_control()
    assert (await d.post(body | forged)).headers["x-kvrelay-mode"] == "local"

    pair, short_pair = rig.control.got("pair")
    assert (pair.prefix.keys, pair.prefix.end_tokens) == (expected.keys, [64, 128])
    assert not short_pair.HasField("prefix")
    legs = [p.engine.seen[0], *d.engine.seen]
    sent = [PrefixKeys.from_params(leg.body["kv_transfer_params"]) for leg in legs]
    assert sent == [expected, expected, None, expected]
