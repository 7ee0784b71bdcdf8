"""A stream with reasoning or tools loses its engine, and its client cannot tell."""

import threading

import pytest

from kvrelay.v1.admin_pb2 import TransferFilter
from tests.engines.answers import words
from tests.engines.checks import assert_pulled
from tests.engines.fleet import metrics
from tests.engines.streams import assert_same_stream, folded, read_stream
from tests.engines.traps import background

pytestmark = [pytest.mark.engine, pytest.mark.matrix, pytest.mark.every_release]

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
TURNS = [{"role": "user", "content": words(300)}]
NOTE = {"type": "string", "pattern": "^([a-z]{2} ){60}$"}
SCHEMA = {"type": "object", "properties": {"note": NOTE}, "required": ["note"]}
FUNCTION = {"name": "write", "parameters": SCHEMA | {"additionalProperties": False}, "strict": True}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
CHAT_TOOLS = {"tools": [{"type": "function", "function": FUNCTION}]}
CHAT_CALL = CHAT_TOOLS | {"tool_choice": {"type": "function", "function": {"name": "write"}}}
MESSAGES_CALL = {
    "tools": [{"name": "write", "input_schema": FUNCTION["parameters"], "strict": True}],
    "tool_choice": {"type": "tool", "name": "write"},
}
RESPONSES_CALL = {
    "tools": [{"type": "function", **FUNCTION}],
    "tool_choice": {"type": "function", "name": "write"},
}
CASES = {
    "reasoning": (CHAT, {"stream_options": {"include_usage": True}}, "reasoning"),
    "offered tools": (CHAT, CHAT_TOOLS | NO_THINKING, "content"),
    "a call": (CHAT, CHAT_CALL | NO_THINKING, "arguments"),
    "a call after reasoning": (CHAT, CHAT_CALL | {"thinking_token_budget": 60}, "arguments"),
    "a call after brief reasoning": (CHAT, CHAT_CALL | {"thinking_token_budget": 4}, "arguments"),
    "thinking": (MESSAGES, {}, "thinking_delta"),
    "tool use": (MESSAGES, MESSAGES_CALL | NO_THINKING, "input_json_delta"),
    "a reasoning item": (RESPONSES, {}, "reasoning_text.delta"),
    "a function call": (RESPONSES, RESPONSES_CALL | NO_THINKING, "function_call_arguments.delta"),
}


def request(case, salt):
    path, fields, _ = CASES[case]
    turns, limit = (
        ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
    )
    common = {"model": "tiny", "temperature": 0, "cache_salt": f"{case} {salt}"}
    return path, common | {turns: TURNS, limit: 250} | fields


def continued(fleet):
    return metrics(fleet["prefill-0"].http)["kvrelay_sidecar_failovers_total:continued"]


def moved_twice(fleet, path, body):
    """The stream's events. It goes from decode-0 to decode-1, and from there to decode-short."""
    moves = {12: ("decode-0", "decode-1"), 40: ("decode-1", "decode-short")}

    def move(count):
        if count in moves:
            fleet.admin.resume(moves[count][1])
            fleet.admin.evict(moves[count][0])

    before = continued(fleet)
    with fleet.drained("decode-0", "decode-1", "decode-short"):
        fleet.admin.resume("decode-0")
        headers, events = read_stream(fleet["prefill-0"].http, path, body, move)
    assert continued(fleet) == before + 2
    check_transfers(fleet, headers)
    return events


def check_transfers(fleet, headers):
    """Each continuation pulled the prompt, with all the output so far."""
    *later, first = fleet.admin.transfers(TransferFilter(request_id=headers["x-request-id"]))
    assert later
    for transfer in later:
        assert transfer.prompt_tokens > first.prompt_tokens
        assert_pulled(fleet.final(transfer.id), transfer.prompt_tokens)


@pytest.mark.parametrize("case", CASES)
def test_it_continues_exactly(fleet, plain, case):
    path, body = request(case, "moved")
    expected = read_stream(plain.http, path, body)[1]
    parts = folded(expected)
    assert any(CASES[case][2] in frame and len(text) > 50 for frame, text in parts), parts
    assert_same_stream(moved_twice(fleet, path, body), expected)


def test_a_stop_string_may_span_the_breaks(fleet, plain):
    path, body = request("offered tools", "stop")
    text = "".join(text for _, text in folded(read_stream(plain.http, path, body)[1]))
    body |= {"stop": [text[100:900]], "logprobs": True}
    ours, theirs = moved_twice(fleet, path, body), read_stream(plain.http, path, body)[1]

    def summary(events):
        choices = [choice for event in events for choice in event["choices"]]
        scored = [entry for c in choices if c["logprobs"] for entry in c["logprobs"]["content"]]
        text = "".join(choice["delta"].get("content") or "" for choice in choices)
        return text, [entry["token"] for entry in scored], choices[-1]["stop_reason"]

    assert summary(ours) == summary(theirs)
    assert summary(ours)[0] == text[:100]


def test_a_continued_response_is_stored_under_the_id_that_its_client_has(fleet):
    events = moved_twice(fleet, *request("a reasoning item", "stored"))
    first, last = events[0]["response"], events[-1]["response"]
    stored = fleet["decode-0"].http.get(f"/v1/responses/{first['id']}").json()
    assert (stored["id"], stored["usage"]) == (last["id"], last["usage"])


def test_all_continue_when_their_engine_dies(fleet, plain):
    def start(path, body):
        going = threading.Event()
        gateway = fleet["prefill-0"].http
        return background(read_stream, gateway, path, body, lambda n: n > 5 and going.set()), going

    requests = [request(case, "killed") for case in CASES]
    penalised = requests[0][0], requests[0][1] | {"presence_penalty": 0.5}
    before = continued(fleet)
    with fleet.drained("decode-1", "decode-short"):
        started = [start(*each) for each in [*requests, penalised]]
        assert all(going.wait(120) for _, going in started)
    fleet["decode-0"].kill_engine_core()

    *results, broken = (future.result() for future, _ in started)
    for each, (headers, events) in zip(requests, results, strict=True):
        assert_same_stream(events, read_stream(plain.http, *each)[1])
        check_transfers(fleet, headers)
    assert continued(fleet) == before + len(requests)
    assert "presence_penalty" in broken[1][-1]["error"]["message"]
