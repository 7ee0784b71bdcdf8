"""What a request for several choices must cost a decode engine, by vLLM's own counters."""

from tests.engines.answers import Answer, assert_equal, greedy
from tests.engines.checks import COMPUTED, assert_pulled, decode_counters
from tests.engines.pair import fresh_prompt
from tests.engines.processes import eventually

CHOICES = 3


def sample(engines, length, **sampling):
    """Hold each choice to plain vLLM's. Return the choices, and the prompt tokens that the decode
    engine computed for all of them."""
    fleet, before = engines.fleet, decode_counters(engines.fleet)
    body = greedy(fresh_prompt(length), n=CHOICES, temperature=1, **sampling)
    ours, plain = _ask(fleet["decode-0"].http, body), _ask(engines.plain.http, body)
    for choice, expected in zip(ours, plain, strict=True):
        assert_equal(choice, expected)
    assert_pulled(fleet.transfer(ours[0]), length, **engines.shape)

    def all_choices_counted():
        counted = decode_counters(fleet) - before
        assert counted["vllm:request_success_total"] == CHOICES
        return counted

    computed = eventually(all_choices_counted, timeout=20)[COMPUTED]
    fleet.assert_clean()
    return ours, computed


def _ask(client, body):
    """An answer for each choice."""
    response = client.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    whole, answers = response.json(), [Answer(response.headers) for _ in range(CHOICES)]
    for choice in whole["choices"]:
        answers[choice["index"]].add(whole | {"choices": [choice]})
    return answers
