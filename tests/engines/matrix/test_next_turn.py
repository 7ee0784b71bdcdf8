"""What a chat's later turns cost a recurrent hybrid, through the gateway and by vLLM's counters."""

import random
from collections import Counter

import pytest

from kvrelay_controlplane.base.policy import Policy
from tests.engines.answers import ask, assert_equal, greedy, greedy_chat
from tests.engines.checks import COMPUTED, TRANSFERRED
from tests.engines.conversations import chain_of
from tests.engines.models import BLOCK, TORCH_ROPE, tiny_args, tiny_model
from tests.engines.pair import fresh_prompt, pair
from tests.engines.processes import eventually
from tests.engines.tokenizer import WORDS

pytestmark = [pytest.mark.engine, pytest.mark.matrix, pytest.mark.every_release]

ANSWERS = pytest.mark.parametrize("answer_tokens", [8, BLOCK + 8], ids=["short", "past a block"])
USUAL = Policy().min_remote_tokens


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder, args = tmp_path_factory.mktemp("hybrid"), [*tiny_args(), *TORCH_ROPE]
    with pair(folder, tiny_model("recurrent"), args) as engines:
        yield engines


def threshold_to_split(answer_tokens):
    """The prefill engine has to borrow a long answer. Two engines then cost about as much as one,
    and the machine's speed would decide between them. A threshold of 0 forces the split."""
    return 0 if answer_tokens > BLOCK else USUAL


class Chat:
    """Holds each turn to plain vLLM's answer, and to a block more than the tokens that it adds."""

    def __init__(self, engines):
        self._fleet, self._plain = engines.fleet, engines.plain
        self._length = 0
        self.modes = []

    def turn(self, body, threshold):
        before = self._counters()
        with self._fleet.policy(min_remote_tokens=threshold):
            answer = ask(self._fleet["decode-0"].http, body)
        assert_equal(answer, ask(self._plain.http, body))
        mode = answer.headers["x-kvrelay-mode"]
        split = mode == "disaggregated"
        # Where vLLM keeps a state within a long answer, the prefill engine borrows that.
        chain = chain_of(self._fleet, answer)
        pulled = chain[-1].tokens_pulled if split else 0

        def all_legs_counted():
            counted = self._counters() - before
            assert counted["vllm:request_success_total"] == 1 + len(chain)
            return counted

        counted = eventually(all_legs_counted, timeout=20)
        new, self._length = answer.usage[0] - self._length, answer.usage[0]
        print(f"{mode}: {new} new tokens, {counted[COMPUTED]:.0f} computed, {pulled} pulled")
        assert 0 < counted[COMPUTED] <= new + BLOCK
        assert counted[TRANSFERRED] == sum(transfer.tokens_pulled for transfer in chain)
        assert pulled <= new + BLOCK
        assert bool(pulled) == split
        self.modes.append(mode)
        return answer

    def _counters(self):
        return sum((i.engine_metrics() for i in self._fleet.instances.values()), Counter())


@ANSWERS
def test_a_chat_in_text(engines, answer_tokens):
    chat, messages, rng = Chat(engines), [], random.Random(answer_tokens)
    split = threshold_to_split(answer_tokens)
    for words, threshold in [(600, USUAL), (400, split), (300, split), (5, USUAL), (5, USUAL)]:
        messages.append({"role": "user", "content": " ".join(rng.choices(WORDS, k=words))})
        answer = chat.turn(greedy_chat("", answer_tokens) | {"messages": messages}, threshold)
        messages.append({"role": "assistant", "content": answer.text})
    assert chat.modes[:3] == ["disaggregated"] * 3
    assert answer_tokens > BLOCK or chat.modes[3:] == ["local"] * 2


@ANSWERS
@pytest.mark.parametrize("past_a_boundary", [0, 1, 40])
def test_a_chat_whose_answers_come_back_token_for_token(engines, answer_tokens, past_a_boundary):
    chat, prompt = Chat(engines), fresh_prompt(4 * BLOCK + past_a_boundary)
    split = threshold_to_split(answer_tokens)
    # The second turn ends as far past a boundary as the first, and the last two stay on decode.
    for message, threshold in [(4 * BLOCK - answer_tokens, USUAL), (5, split), (5, 512), (0, 512)]:
        answer = chat.turn(greedy(prompt, answer_tokens), threshold)
        prompt = prompt + [int(token.removeprefix("token_id:")) for token in answer.tokens]
        prompt += fresh_prompt(message)
    assert chat.modes == ["disaggregated"] * 2 + ["local"] * 2
