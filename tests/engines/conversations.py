"""Conversations on real engines, each turn held to plain vLLM's answer and to vLLM's counters."""

import contextlib
import os
import random
from collections import Counter
from dataclasses import dataclass

from tests.engines.answers import STREAMED, Answer, ask, assert_equal, greedy, greedy_chat
from tests.engines.checks import COMPUTED, TRANSFERRED, warm
from tests.engines.models import BLOCK
from tests.engines.pair import fresh_prompt
from tests.engines.processes import eventually
from tests.engines.tokenizer import WORDS
from tests.engines.traps import background

_ANSWERED = "vllm:request_success_total"


def chain_of(fleet, answer):
    """The final records of the transfers behind an answer, in chain order."""
    if answer.headers["x-kvrelay-mode"] == "local":
        return []
    last = fleet.transfer(answer)
    return [fleet.final(last.previous_id), last] if last.previous_id else [last]


@dataclass
class Turn:
    answer: Answer
    new: int
    """The tokens that its prompt adds to the last prompt and answer."""
    chain: list
    computed: Counter
    """By instance, as vLLM counts."""

    @property
    def shape(self):
        """Such as "decode-0 lends > prefill-0 > decode-0"."""
        sources = [t.prefill + " lends" * t.cached_only for t in self.chain]
        return " > ".join([*sources, self.decode])

    @property
    def decode(self):
        return self.chain[-1].decode if self.chain else next(iter(self.computed))


class Conversation:
    """`kind` is "chat", "text" or "ids". The model may only say words that are one token each, so
    that a text answer comes back as the tokens that were generated."""

    def __init__(self, fleet, plain, kind="chat", **fields):
        self._fleet, self._plain, self._kind = fleet, plain, kind
        self._random = random.Random(f"{os.environ.get('PYTEST_CURRENT_TEST')} {fresh_prompt(1)}")
        tokenized = plain.http.post("/tokenize", json={"prompt": " " + " ".join(WORDS)})
        self._ids = dict(zip(WORDS, tokenized.json()["tokens"][-len(WORDS) :], strict=True))
        self._fields = fields | {"allowed_token_ids": list(self._ids.values())}
        self._said, self._length = [], 0

    def say(self, words, answer_tokens=8, **fields):
        """Add a message, and return the request for its answer."""
        self._said.append("".join(f" {word}" for word in self._random.choices(WORDS, k=words)))
        fields = self._fields | fields
        if self._kind == "chat":
            roles = ("user", "assistant") * len(self._said)
            messages = [{"role": r, "content": c} for r, c in zip(roles, self._said, strict=False)]
            return greedy_chat("", answer_tokens, **fields) | {"messages": messages}
        text = "".join(self._said)
        prompt = text if self._kind == "text" else [self._ids[word] for word in text.split()]
        return greedy(prompt, answer_tokens, **fields)

    def hear(self, body, answer):
        """Check and keep the answer to `body`. Returns how many tokens its prompt had added."""
        assert_equal(answer, ask(self._plain.http, body))
        self._said.append(answer.text)
        new, self._length = answer.usage[0] - self._length, sum(answer.usage)
        return new

    def turn(self, words, answer_tokens=8, **fields):
        """A turn that computes at most its new tokens and two blocks, over all engines."""
        body, before = self.say(words, answer_tokens, **fields), self._counters()
        answer = ask(self._fleet["prefill-0"].http, body)
        chain = chain_of(self._fleet, answer)

        def all_legs_counted():
            counted = {name: now - before[name] for name, now in self._counters().items()}
            assert sum(counts[_ANSWERED] for counts in counted.values()) == 1 + len(chain)
            return counted

        counted = eventually(all_legs_counted, timeout=20)
        computed = +Counter({name: counts[COMPUTED] for name, counts in counted.items()})
        turn = Turn(answer, self.hear(body, answer), chain, computed)
        pulled = sum(transfer.tokens_pulled for transfer in chain)
        print(f"{turn.shape}: {turn.new} new, {computed.total():.0f} computed, {pulled} pulled")
        assert turn.new - BLOCK <= computed.total() <= turn.new + 2 * BLOCK, turn
        assert sum(counts[TRANSFERRED] for counts in counted.values()) == pulled
        assert not any(transfer.HasField("failure") for transfer in chain), chain
        return turn

    def _counters(self):
        return {name: each.engine_metrics() for name, each in self._fleet.instances.items()}


def evict_everything(instance):
    for _ in range(instance.record.engine.total_blocks * BLOCK // 3900 + 1):
        warm([instance], greedy(fresh_prompt(4000)))


@contextlib.contextmanager
def streaming(fleet):
    """Keep a stream running on a decode instance. It starts again whenever it has ended."""
    over, begun = [], []

    def stream():
        body = greedy(fresh_prompt(20), 4000, **STREAMED)
        while not over:
            with fleet["prefill-0"].http.stream("POST", "/v1/completions", json=body) as response:
                for _ in response.iter_lines():
                    begun.append(True)
                    if over:
                        return

    def has_begun():
        assert begun

    running = background(stream)
    try:
        eventually(has_begun)
        yield
    finally:
        over.append(True)
        running.result()
