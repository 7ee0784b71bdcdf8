"""Pairing follows what real engines have cached."""

import random

import pytest

from tests.engines.answers import ask, assert_equal, greedy, greedy_chat, token_ids
from tests.engines.checks import COMPUTED, assert_pulled, warm
from tests.engines.models import BLOCK
from tests.engines.processes import eventually, killed
from tests.engines.tokenizer import WORDS

pytestmark = pytest.mark.engine


def prose(words, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def whole_blocks(tokens):
    return tokens // BLOCK * BLOCK


class Asker:
    """Asks through each sidecar in turn, and holds every answer to plain vLLM's."""

    def __init__(self, fleet, plain):
        self._fleet, self._plain = fleet, plain
        self._gateways = list(fleet.instances.values())

    def __call__(self, body):
        self._gateways.append(self._gateways.pop(0))
        answer = ask(self._gateways[0].http, body)
        assert_equal(answer, ask(self._plain.http, body))
        eventually(self._at_rest)
        return answer

    def _at_rest(self):
        assert not any(r.active_requests or r.pinned_blocks for r in self._fleet.records())

    def computing(self, body):
        """The answer, and the prompt tokens that each engine computed for it, by its own count."""

        def counts():
            return {one.id: one.engine_metrics()[COMPUTED] for one in self._gateways}

        before = counts()
        answer = self(body)

        def computed():
            found = {name: n - before[name] for name, n in counts().items() if n > before[name]}
            assert found
            return found

        return answer, eventually(computed)


@pytest.fixture(scope="module", autouse=True)
def unmeasured(running_fleet):
    """Speeds steer pairing too, and other tests leave some that were measured under their load."""
    with killed(running_fleet.control):
        pass
    running_fleet.wait_ready()


@pytest.fixture
def asker(fleet, plain):
    return Asker(fleet, plain)


def test_a_repeated_prompt_goes_where_it_is_cached(fleet, asker):
    body = greedy(prose(1500, "repeated"))
    answer = asker(body)
    first, length = fleet.transfer(answer), answer.usage[0]
    assert_pulled(first, length)

    # Three in a row: taking turns would reach the other decode instance.
    for _ in range(3):
        again = fleet.transfer(asker(body))
        assert again.decode == first.decode
        assert_pulled(again, length, cached=whole_blocks(length - 1))


def test_a_shared_document_is_prefilled_where_it_is_cached(fleet, asker):
    document = prose(1500, "document")
    first = fleet.transfer(asker(greedy(document)))
    with fleet.drained(first.decode):
        for question in range(3):
            answer, computed = asker.computing(greedy(f"{document} {prose(300, question)}"))
            transfer = fleet.transfer(answer)
            assert transfer.prefill == first.prefill and transfer.tokens_pulled >= 300
            assert computed[first.prefill] <= 300 + BLOCK


def test_a_chats_next_turn_moves_only_its_new_tokens_or_none(fleet, asker):
    def next_turn(body, answer, words):
        turn = [("assistant", answer.text), ("user", prose(words, "turn"))]
        said = [{"role": role, "content": content} for role, content in turn]
        return body | {"messages": body["messages"] + said}

    # The threshold counts estimated tokens, and each of these long words passes for one and a half.
    with fleet.policy(min_remote_tokens=512):
        opening = greedy_chat(prose(1500, "chat"))
        answer = asker(opening)
        first = fleet.transfer(answer)
        assert_pulled(first, answer.usage[0])

        short, computed = asker.computing(next_turn(opening, answer, 20))
        assert short.headers["x-kvrelay-reason"] == "cached_on_decode"
        assert computed.keys() == {first.decode} and computed[first.decode] < 2 * BLOCK

    long = asker(next_turn(opening, answer, 700))
    second = fleet.transfer(long)
    assert second.decode == first.decode
    assert second.tokens_cached >= whole_blocks(first.prompt_tokens)
    assert_pulled(second, long.usage[0], cached=second.tokens_cached)


def test_another_salt_or_an_eviction_leaves_nothing_to_find(fleet, asker):
    body = greedy(token_ids(1500, "evicted"))

    def expected_on_decode(body):
        transfer = fleet.transfer(asker(body))
        return transfer, transfer.attempts[0].forecast.decode_tokens_cached

    first, _ = expected_on_decode(body)
    assert expected_on_decode(body)[1] == whole_blocks(1500)
    salted, expected = expected_on_decode(body | {"cache_salt": "another"})
    assert_pulled(salted, 1500)
    assert expected == 0

    decode = fleet[first.decode]
    for filler in range(decode.record.engine.total_blocks * BLOCK // 4000 + 1):
        warm([decode], greedy(token_ids(4000, filler)))
    evicted, expected = expected_on_decode(body)
    assert_pulled(evicted, 1500)
    assert expected == 0
