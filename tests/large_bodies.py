"""Bodies that cost a gateway the most for their size, each just within the default limits."""

import json

SIZE = 60_000_000


def _filled(start, item, end, size=SIZE):
    return (start + item * (size // len(item)) + end).encode()


_PROMPT = '"prompt":"Hello","max_tokens":1'
_IMAGE = '[{"type":"image_url","image_url":{"url":"data:image/png;base64,'
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
LARGE_BODIES = {
    "60 MB of floats with one NaN": (
        COMPLETIONS,
        lambda: _filled(f'{{{_PROMPT},"x":[', "0.123456,", "NaN]}"),
    ),
    "60 MB of floats": (COMPLETIONS, lambda: _filled(f'{{{_PROMPT},"x":[', "0.123456,", "0]}")),
    "60 MB of short strings in chat_template_kwargs": (
        CHAT,
        lambda: _filled(f'{{{_PROMPT},"chat_template_kwargs":{{"a":[', '"abc",', '""]}}'),
    ),
    "7 MB of zeros in tools": (
        CHAT,
        lambda: _filled(f'{{{_PROMPT},"tools":[', "0,", "0]}", 7_000_000),
    ),
    "a million fields": (
        COMPLETIONS,
        lambda: json.dumps({"prompt": "Hello"} | dict.fromkeys(range(1_000_000), 0)).encode(),
    ),
    "60 MB of token ids": (COMPLETIONS, lambda: _filled('{"prompt":[', "1234,", "1]}")),
    "60 MB of text with emoji": (
        COMPLETIONS,
        lambda: _filled('{"prompt":"', "a word 🙂\\n ", '"}', SIZE * 3 // 4),
    ),
    "a message of 60 MB of quotes": (
        CHAT,
        lambda: _filled(f'{{{_PROMPT},"messages":[{{"role":"user","content":"', '\\"', '"}]}'),
    ),
    "a 60 MB image": (
        CHAT,
        lambda: _filled(
            f'{{{_PROMPT},"messages":[{{"role":"user","content":{_IMAGE}', "AAAA", '"}}]}]}'
        ),
    ),
}
"""By name, the route and a function that makes the body."""
