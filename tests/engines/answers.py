"""Asking for a greedy completion, and comparing it with plain vLLM's."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tests.engines.models import TINY_VOCABULARY
from tests.engines.tokenizer import WORDS

# Batching and chunking reorder float32 sums, which moves log-probabilities by about 1e-5.
TOLERANCE = 1e-3
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def token_ids(count, seed):
    rng = random.Random(f"{seed}/{count}")
    return [rng.randrange(100, TINY_VOCABULARY) for _ in range(count)]


def words(count):
    """A text of that many tokens."""
    rng = random.Random(count)
    return "".join(f" {rng.choice(WORDS)}" for _ in range(count))


def greedy(prompt, max_tokens=8, **fields):
    return {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": 2,
        "return_tokens_as_token_ids": True,
        **fields,
    }


def greedy_chat(content, max_tokens=8, **fields):
    body = greedy(None, max_tokens, logprobs=True, top_logprobs=2, **fields)
    del body["prompt"]
    return body | {"messages": [{"role": "user", "content": content}]}


@dataclass
class Answer:
    headers: dict
    ids: set = field(default_factory=set)
    text: str = ""
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    margins: list = field(default_factory=list)
    endings: list = field(default_factory=list)
    usage: tuple | None = None

    def add(self, body):
        """Take in a whole response or one event, of a completion or a chat."""
        assert "error" not in body, body
        self.ids.add(body["id"])
        if usage := body.get("usage"):
            self.usage = usage["prompt_tokens"], usage["completion_tokens"]
        for choice in body["choices"]:
            message = choice.get("message") or choice.get("delta") or {}
            self.text += choice.get("text") or message.get("content") or ""
            if choice["finish_reason"]:
                self.endings.append((choice["finish_reason"], choice.get("stop_reason")))
            for token, logprob, top in _logprobs(choice["logprobs"] or {}):
                best, second = sorted(top, reverse=True)[:2]
                self.tokens.append(token)
                self.logprobs.append(logprob)
                self.margins.append(best - second)


def _logprobs(logprobs):
    for entry in logprobs.get("content") or []:
        yield entry["token"], entry["logprob"], [top["logprob"] for top in entry["top_logprobs"]]
    for index, token in enumerate(logprobs.get("tokens", [])):
        yield token, logprobs["token_logprobs"][index], logprobs["top_logprobs"][index].values()


def ask(client, body, on_event=lambda answer: None, headers=None):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    with client.stream("POST", path, json=body, headers=headers) as response:
        assert response.status_code == 200, response.read()
        answer = Answer(response.headers)
        if not body.get("stream"):
            answer.add(json.loads(response.read()))
            return answer
        for line in filter(None, response.iter_lines()):
            if line == "data: [DONE]":
                return answer
            answer.add(json.loads(line.removeprefix("data: ")))
            on_event(answer)
    raise AssertionError("the stream ended without [DONE]")


def ask_all(clients, bodies):
    """Send all at once, through each client in turn."""
    with ThreadPoolExecutor(len(bodies)) as threads:
        asked = [threads.submit(ask, clients[i % len(clients)], b) for i, b in enumerate(bodies)]
        return [future.result() for future in asked]


def assert_equal(answer, plain):
    assert plain.tokens and len(answer.ids) == 1
    for index, (ours, theirs) in enumerate(zip(answer.tokens, plain.tokens, strict=False)):
        difference = abs(answer.logprobs[index] - plain.logprobs[index])
        assert difference < TOLERANCE, f"log-probability {index} is off by {difference}"
        if ours != theirs:
            # Two runs of plain vLLM part ways at a tie too, and nothing after it compares.
            assert plain.margins[index] < TOLERANCE / 10, f"token {index} differs"
            return
    assert (answer.tokens, answer.text) == (plain.tokens, plain.text)
    assert (answer.endings, answer.usage) == (plain.endings, plain.usage)
