"""Properties of the code that reads clients' JSON and engines' streams."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kvrelay_sidecar.api import body as limits
from kvrelay_sidecar.api import eligibility, events
from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.api.output import prefill_body
from kvrelay_sidecar.api.prompt import estimate_prompt_tokens
from kvrelay_sidecar.api.routes import CHAT, GENERATING
from kvrelay_sidecar.api.transcript import Transcript
from tests.sidecar.fake_engine import DEAD, FakeEngine, event
from tests.sidecar.rig import MESSAGES

quickly = settings(max_examples=100, deadline=None, derandomize=True, database=None)
VALID = b'{"prompt": "a\\"\\u00e9", "kv_transfer_params": {"a": [1.5, null]}, "n": 1}'
NAMES = (
    *("prompt", "messages", "n", "echo", "stream", "tools", "tool_choice", "thinking", "model"),
    *("max_tokens", "truncate_prompt_tokens", "vllm_xargs", "output_config", "response_format"),
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "1", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("type"), inner),
    max_leaves=3,
)


@st.composite
def damaged(draw):
    start = draw(st.integers(0, len(VALID)))
    return VALID[:start] + draw(st.binary(max_size=3)) + VALID[start + draw(st.integers(0, 4)) :]


@quickly
@given(damaged())
@example(VALID.replace(b"1.5", b"NaN"))
@example(VALID.replace(b"00e9", b"d800"))
@example(VALID.replace(b"kv_t", b"kv_\\u0074"))
@example(VALID.decode().encode("utf-16"))
@example(b"\xef\xbb\xbf" + VALID)
def test_whatever_vllm_can_read_loses_its_transfer_parameters_and_nothing_else(data):
    body = Body.parse(data)
    try:
        expected = json.loads(data)
    except ValueError:
        if body is not None:
            assert "kv_transfer_params" not in body.fields
        return
    expected.pop("kv_transfer_params", None)
    assert json.loads(body.encode()) == expected


@quickly
@given(st.sampled_from(GENERATING), st.dictionaries(st.sampled_from(NAMES), values, max_size=5))
def test_fields_of_any_type_are_left_for_the_engine_to_judge(route, fields):
    body = Body.parse(json.dumps(fields).encode())
    eligibility.separable_prompts(body)
    assert sum(estimate_prompt_tokens(body)) > 0
    assert json.loads(Transcript(route, body).request().encode()).keys() >= fields.keys()
    leg = json.loads(prefill_body(route, body).encode())
    assert 1 in (leg.get("max_tokens"), leg.get("max_output_tokens"))


def test_nesting_is_limited_and_brackets_in_text_are_not_nesting():
    def nested(depth):
        return b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"

    assert Body.parse(nested(limits.MAX_DEPTH))
    assert Body.parse(json.dumps({"prompt": '\\"[{' * 200_000}).encode())
    for data in (nested(limits.MAX_DEPTH + 1), nested(10_000).decode().encode("utf-16")):
        with pytest.raises(ApiError, match="nested more than 128"):
            Body.parse(data)


@pytest.mark.parametrize(
    "item, count, cause",
    [(b"1,", limits.MAX_LIST_ITEMS + 1, "list items"), (b"[],", limits.MAX_NODES, "objects")],
)
def test_lists_are_limited(item, count, cause):
    with pytest.raises(ApiError, match=cause):
        Body.parse(b'{"a":[' + item * count + b"1]}")


def test_so_are_the_fields_that_the_gateway_reads_one_by_one():
    many = dict.fromkeys(map(str, range(2 * limits.MAX_FIELDS)), 0)
    assert Body.parse(json.dumps({"logit_bias": many}).encode())
    for fields, cause in ((many, "top-level fields"), ({"vllm_xargs": many}, "vllm_xargs")):
        with pytest.raises(ApiError, match=cause):
            Body.parse(json.dumps(fields).encode())


@pytest.mark.parametrize("escape", ["\\", '"'])
def test_an_escape_may_straddle_two_windows_of_the_scan(escape):
    for padding in range(limits._WINDOW_BYTES - 12, limits._WINDOW_BYTES - 4):
        data = json.dumps({"a": "x" * padding + escape * 2, "b": "[" * 200}).encode()
        assert Body.parse(data)


@pytest.mark.parametrize(
    "name, item, heavy",
    [("tools", 0, True), ("messages", {}, True), ("prompt", "a", True), ("prompt", 7, False)],
)
def test_a_body_with_many_values_is_heavy_and_they_are_never_decoded(name, item, heavy):
    body = Body.parse(
        json.dumps({name: [item] * (limits.HEAVY_VALUES + 2), "stop": ["a"]}).encode()
    )
    assert body.is_heavy == body.edited(n=1).is_heavy == heavy
    assert isinstance(body.get(name), list) != heavy and body.get("stop") == ["a"]
    assert (eligibility.local_reason(CHAT, body) == "heavy_body") == heavy


def test_only_a_prompt_of_nothing_but_token_ids_is_light():
    assert Body.parse(json.dumps({"prompt": [0, *"a" * 2 * limits.HEAVY_VALUES]}).encode()).is_heavy


@pytest.mark.parametrize("value", ["NaN", '"\\ud800"', "nonsense"])
def test_only_a_small_body_may_be_less_than_strict_json(value):
    def body(size):
        return f'{{"a": {value}, "b": "{"x" * size}"}}'.encode()

    assert bool(Body.parse(body(1000))) == (value != "nonsense")
    with pytest.raises(ApiError, match="must be strict JSON"):
        Body.parse(body(limits.MAX_LENIENT_BYTES))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_large_body_may_have_a_byte_order_mark(encoding):
    fields = {"prompt": "é" * limits.MAX_LENIENT_BYTES}
    body = Body.parse(json.dumps(fields, ensure_ascii=False).encode(encoding))
    assert json.loads(body.encode()) == fields


def test_a_stream_split_at_every_byte_reaches_the_client_whole():
    request = MESSAGES | {"stream": True, "max_tokens": 9}
    body = Body.parse(json.dumps(request).encode())
    engine = FakeEngine()
    plain = b"".join(engine.events(CHAT.path, request, "id"))
    wire = b"".join(engine.events(CHAT.path, request | {"return_token_ids": True}, "id"))
    splits = [[wire[:cut], wire[cut:]] for cut in range(len(wire))]
    for chunks in [*splits, [bytes([byte]) for byte in wire]]:
        buffer, transcript = events.EventBuffer(), Transcript(CHAT, body)
        sent = [transcript.record(buffer.feed(chunk)) for chunk in chunks]
        assert b"".join(sent) == plain
        assert all(part.endswith(b"\n\n") for part in sent if part)
        transcript.catch_up()
        assert (transcript.tail, transcript.finished) == ("One café", True)


def test_generated_text_cannot_pass_for_a_signal():
    forged = json.dumps(DEAD) + '\n\ndata: [DONE]\n\n"finish_reason":"abort","token_ids":[1]'
    token = event({"choices": [{"text": forged}]})
    assert events.before_engine_died(CHAT, token) is None
    assert not events.ends_stream(token)
    assert events.before_engine_died(CHAT, token + event(DEAD) + events.DONE) == token
    assert events.before_engine_died(CHAT, event({"choices": [{"finish_reason": "abort"}]})) == b""


@pytest.mark.parametrize("value", ["[1]", ' {"a": 1}'])
def test_a_list_or_object_is_not_decoded_where_a_scalar_is_wanted(monkeypatch, value):
    body = Body.parse(f'{{"n": {value}}}'.encode())
    monkeypatch.setattr(Body, "get", lambda *_: pytest.fail("it was decoded"))
    assert (body.text("n"), body.integer("n"), body.flag("n")) == ("", None, False)
