"""Responses in a form that two runs of one server would agree on, and their comparison."""

import json

import pytest

from tests.engines.answers import TOLERANCE

_RANDOM = {"id", "item_id", "call_id", "created", "created_at", "system_fingerprint"}
_RANDOM |= {"previous_response_id"}
_PIECEWISE = {"text", "content", "arguments", "delta", "partial_json"}


def digest(response):
    kind = response.headers["content-type"].partition(";")[0]
    body = _fold(response.text) if kind == "text/event-stream" else response.json()
    return {"status": response.status_code, "type": kind, "body": _mask(body)}


def assert_same(ours, theirs, path=""):
    if isinstance(theirs, dict) and isinstance(ours, dict):
        assert ours.keys() == theirs.keys(), f"{path}: {ours} is not {theirs}"
        for key, value in theirs.items():
            assert_same(ours[key], value, f"{path}.{key}")
    elif isinstance(theirs, list) and isinstance(ours, list):
        assert len(ours) == len(theirs), f"{path}: {ours} is not {theirs}"
        for index, value in enumerate(theirs):
            assert_same(ours[index], value, f"{path}[{index}]")
    else:
        expected = pytest.approx(theirs, abs=TOLERANCE) if isinstance(theirs, float) else theirs
        assert ours == expected, f"{path}: {ours!r} is not {theirs!r}"


def _mask(value):
    if isinstance(value, list):
        return [_mask(item) for item in value]
    if isinstance(value, dict):
        return {k: bool(v) if k in _RANDOM else _mask(v) for k, v in value.items()}
    return value


def _fold(stream):
    """vLLM joins deltas when its reader lags, so only their sum is repeatable."""
    folded, ids = {}, set()
    for block in filter(None, stream.split("\n\n")):
        fields = dict(line.split(": ", 1) for line in block.splitlines())
        event = {"type": "done"} if fields["data"] == "[DONE]" else json.loads(fields["data"])
        event.pop("sequence_number", None)
        ids.add(event.get("id"))
        choices = event.pop("choices", [])
        for choice in choices:
            _add(folded, {f"choice {choice['index']}": choice})
        _add(folded, {fields.get("event") or event.get("type") or "envelope": event})
    return folded | {"ids": len(ids - {None})}


def _add(total, part):
    for key, value in part.items():
        before = total.get(key)
        if key == "tool_calls" and isinstance(value, list):
            value = {str(call["index"]): call for call in value}
        if isinstance(value, dict) and isinstance(before, dict):
            _add(before, value)
        elif before and value and (isinstance(value, list) or key in _PIECEWISE):
            total[key] = before + value
        elif value or not before:
            total[key] = value
