"""A model whose tokens are bytes, behind vLLM's rules for text, stop strings and limits."""

import codecs
from dataclasses import dataclass

SPECIAL = 256
"""A token that output leaves out, and that /detokenize shows."""
STORY = [*"One café, 5 € STOP ".encode(), SPECIAL, *"and 🙂 the end. ".encode()]
MAX_MODEL_LEN = 4096


def tokenize(text):
    return list(text.encode(errors="replace"))


def detokenize(ids):
    return b"".join(b"<|s|>" if i == SPECIAL else bytes([i]) for i in ids).decode(errors="replace")


def next_token(context, story):
    """The story's next token, or "#" if the output so far is wrong, so that a bad resume shows.

    The output begins after the prompt's last "?".
    """
    told = context[::-1].index(ord("?")) if ord("?") in context else len(context)
    start = len(context) - told
    if start and any(t != story[i % len(story)] for i, t in enumerate(context[start:])):
        return ord("#")
    return story[told % len(story)]


@dataclass
class Step:
    ids: list
    text: str
    finish_reason: str | None = None
    stop_reason: str | None = None


def generate(prompt, request, max_tokens, story=STORY):
    stop = request.get("stop") or []
    stops = [stop] if isinstance(stop, str) else stop
    include_stop = request.get("include_stop_str_in_output", False)
    hold = 0 if include_stop else max(map(len, stops), default=1) - 1
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    context, text, sent = list(prompt), "", 0
    for count in range(1, max_tokens + 1):
        token = next_token(context, story)
        context.append(token)
        piece = "" if token == SPECIAL else decoder.decode(bytes([token]))
        text += piece
        finish, reason = ("length" if count == max_tokens else None), None
        if piece and count > request.get("min_tokens", 0):
            for candidate in stops:
                found = text.find(candidate, max(len(text) - len(piece) - len(candidate) + 1, 0))
                if found >= 0:
                    text = text[: found + len(candidate) * include_stop]
                    finish, reason = "stop", candidate
                    break
        upto = len(text) if finish else max(len(text) - hold, sent)
        yield Step([token], text[sent:upto], finish, reason)
        sent = upto
        if finish:
            return


def merged(steps):
    """Several steps as one, as vLLM sends them to a reader that has fallen behind."""
    ids = [token for step in steps for token in step.ids]
    text = "".join(step.text for step in steps)
    return Step(ids, text, steps[-1].finish_reason, steps[-1].stop_reason)
