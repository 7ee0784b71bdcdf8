"""Reading a stream of any route in a form that two runs can be compared in."""

import itertools
import json
import re

from tests.engines.builds import CPU_BUILD

_PIECES = ("text", "content", "reasoning", "arguments", "thinking", "partial_json", "delta")
_MINTED = re.compile(r'("(?:id|item_id|call_id|signature)": )("[^"]*")')
_VARYING = {"created", "created_at", "completed_at", "sequence_number", "system_fingerprint"}
if CPU_BUILD:
    # vLLM 0.32 counts a token that ends in half a character only if it is grouped with another.
    _VARYING.add("reasoning_tokens")
_CACHE_COUNTS = {"prompt_tokens_details", "input_tokens_details", "cached_tokens_per_turn"}


def read_stream(client, path, body, on_event=lambda count: None):
    with client.stream("POST", path, json=body | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        events = []
        for line in response.iter_lines():
            assert not line.startswith(":"), "a mark has reached the client"
            if line.startswith("data: {"):
                events.append(json.loads(line.removeprefix("data: ")))
                on_event(len(events))
    numbers = [event["sequence_number"] for event in events if "sequence_number" in event]
    assert numbers == list(range(len(numbers)))
    return response.headers, events


def folded(events):
    """The events, with neighbours joined where they differ only in their piece of text, since vLLM
    groups tokens by chance. Ids are numbered, which keeps what refers to what."""
    ids, joined = {}, []
    for event in itertools.chain.from_iterable(map(_ending_apart, events)):
        pieces = []
        frame = json.dumps(_without_pieces(event, pieces))
        frame = _MINTED.sub(lambda m: m[1] + str(ids.setdefault(m[2], len(ids))), frame)
        if joined and joined[-1][0] == frame:
            joined[-1][1] += "".join(pieces)
        else:
            joined.append([frame, "".join(pieces)])
    return joined


def _ending_apart(event):
    """A chat's finish reason comes with its last group of tokens, however many those are. So do
    some fields that the other chunks lack."""
    (choice,) = event.get("choices") or [{}]
    if not choice.get("finish_reason"):
        return [event]
    rest = choice | {"finish_reason": None}
    ending = {name: rest.pop(name) for name in ("stop_reason", "weight_versions") if name in rest}
    ending |= {"ending": choice["finish_reason"], "passed": event.get("kv_transfer_params")}
    pieces = []
    _without_pieces(choice["delta"], pieces)
    return [event | {"choices": [rest]}, ending] if any(pieces) else [ending]


def _without_pieces(value, pieces):
    if isinstance(value, list):
        return [_without_pieces(item, pieces) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for name, item in value.items():
        if name in _PIECES and isinstance(item, str):
            pieces.append(item)
            kept[name] = ""
        elif name not in _VARYING | _CACHE_COUNTS:
            kept[name] = _without_pieces(item, pieces)
    return kept


def assert_same_stream(ours, theirs):
    ours, theirs = folded(ours), folded(theirs)
    for one, other in itertools.zip_longest(ours, theirs):
        assert one == other, f"{one}\nis not\n{other}"
