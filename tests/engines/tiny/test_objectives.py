"""Every plan that objectives lead to gives plain vLLM's answer, and computes each token once."""

import contextlib
import threading
import uuid
from collections import Counter
from concurrent import futures

import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay_core.step_times import LEAST_PROMPT_SHARE, StepTimes, Work
from tests.engines.answers import STREAMED, Answer, ask, assert_equal, greedy, token_ids
from tests.engines.checks import COMPUTED, TRANSFERRED, assert_pulled
from tests.engines.models import BLOCK, TINY_CHUNK
from tests.engines.processes import eventually, frozen, killed
from tests.engines.traps import background

pytestmark = [pytest.mark.engine, pytest.mark.every_release(matrix=True)]

UNREACHABLE = "0.0001s"
"""A gap under which prompts get the least share of a step, however fast the machine is."""


def counting(fleet):
    """Returns a function that gives the tokens which each engine has since computed and pulled."""
    before = {name: each.engine_metrics() for name, each in fleet.instances.items()}

    def counted():
        counts = {name: fleet[name].engine_metrics() - then for name, then in before.items()}
        return {name: (its[COMPUTED], its[TRANSFERRED]) for name, its in counts.items()}

    return counted


def assert_counted(counted, **expected):
    def agree():
        found = {name.replace("-", "_"): its for name, its in counted().items() if any(its)}
        assert found == expected

    eventually(agree, timeout=20)


def time_again(instances, length):
    """Engines have step times from under the load of their start, or of other tests.

    Each prompt gets an answer, since it takes small and large steps to find what a token costs.
    """
    for _ in range(3):
        for instance in instances:
            with instance.engine_http() as engine:
                ask(engine, greedy(token_ids(length, "timed"), 8, cache_salt=uuid.uuid4().hex))


class Stream:
    """A long answer that has begun."""

    def __init__(self, client, seed):
        self.body, self.tokens = greedy(token_ids(100, seed), 500, **STREAMED), 0
        begun = threading.Event()

        def note(answer):
            self.tokens = len(answer.tokens)
            begun.set()

        self.answer = background(ask, client, self.body, note)
        assert begun.wait(60)


def assert_timed(record):
    times = StepTimes.from_proto(record.step_times)
    assert 0 < times.seconds(Work(1, 100)) < times.seconds(Work().with_chunk(0, 4000))


def test_every_engine_has_been_timed(fleet):
    for record in fleet.records():
        assert record.HasField("step_times")
        assert (record.engine.slots, record.engine.step_tokens) == (64, TINY_CHUNK)

    def prompts_take_longer():
        """Engines that start together slow each other's first steps, which are their smallest."""
        time_again(fleet.instances.values(), 1000)
        for record in fleet.records():
            assert_timed(record)

    eventually(prompts_take_longer, timeout=30)


def test_an_engine_that_starts_alone_is_timed_before_its_first_request(fleet):
    with fleet.losing_engines() as lost:
        (instance := fleet["decode-1"]).kill_engine()
    assert lost == {instance.id}
    assert_timed(instance.record)


def test_a_prompt_is_paced_beside_a_stream(fleet, plain):
    client, counted, body = (
        fleet["decode-0"].http,
        counting(fleet),
        greedy(token_ids(3500, "paced"), 1),
    )
    with (
        fleet.policy(token_gap_objective=UNREACHABLE),
        fleet.drained("prefill-0", "prefill-1", "decode-1"),
    ):
        stream = Stream(client, "beside")
        before, answer = stream.tokens, ask(client, body)
        steps = stream.tokens - before
        assert_equal(stream.answer.result(), ask(plain.http, stream.body))
    assert_equal(answer, ask(plain.http, body))
    print(f"the prompt took {steps} steps, where 14 full ones would do")
    assert steps > 28
    assert_counted(counted, decode_0=(3600, 0))


def test_with_a_loose_objective_prefill_instances_answer_too(fleet, plain):
    """The decode engine is frozen until another has answered. So its queue grows until even a
    prefill instance that seems several times slower, on a busy machine, is the better choice."""
    bodies = [greedy(token_ids(900 + n, "loose"), **STREAMED) for n in range(48)]
    time_again(fleet.instances.values(), 900)
    counted, clients = counting(fleet), [each.http for each in fleet.instances.values()]
    policy = fleet.policy(
        first_token_objective="200s", min_remote_tokens=256, silence_timeout="30s"
    )
    with policy, fleet.drained("decode-1"):
        met = sum(each.met for each in fleet.admin.status().attainments)
        with frozen(fleet["decode-0"].engine_processes):
            asked = [background(ask, clients[n % 4], body) for n, body in enumerate(bodies)]
            futures.wait(asked, timeout=20, return_when=futures.FIRST_COMPLETED)
        answers = [each.result() for each in asked]

        def all_met():
            assert fleet.admin.status().attainments[0].met == met + len(bodies)

        eventually(all_met)
    for body, answer in zip(bodies, answers, strict=True):
        assert_equal(answer, ask(plain.http, body))
    assert Counter(answer.headers.get("x-kvrelay-reason") for answer in answers)["spare_prefill"]

    def computed_once():
        computed = sum(tokens for tokens, _ in counted().values())
        assert 0 <= computed - sum(len(body["prompt"]) for body in bodies) <= len(bodies)

    eventually(computed_once, timeout=20)


def objective_for_tails(p, d, length):
    """One that allows for a queue on P, and that D could not meet for a whole prompt.

    There is none if a busy machine has made one of the two seem much slower than the other.
    """
    on_p, on_d = (StepTimes.from_proto(each.record.step_times) for each in (p, d))
    steps = range(0, length, TINY_CHUNK)
    seconds = sum(on_p.seconds(Work().with_chunk(start, TINY_CHUNK)) for start in steps)
    # Pacing leaves a prompt its least share of each step, but never less than one token.
    token_by_token = length * on_d.seconds(Work(1, on_d.stream_context).with_chunk(length / 2, 1))
    paced = min(on_d.chunk_seconds(0, length) / LEAST_PROMPT_SHARE, token_by_token)
    print(f"a prompt takes {seconds:.2f} s on P, and {paced:.2f} s on D")
    assert 6 < paced / seconds < 20, "the engines were not timed alike"
    return f"{min(8 * seconds, 0.8 * paced):.3f}s"


@contextlib.contextmanager
def frozen_for_tails(fleet, p, d, length):
    """Time both engines, give D a stream, and freeze them under that objective. Yields the
    function from `counting`."""
    time_again([p, d], length)
    with killed(fleet.control):  # It has averages from other tests' requests.
        pass
    fleet.wait_ready()
    endless = greedy(token_ids(100, "on the sink"), 3990, stream=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(fleet.policy(silence_timeout="30s", token_gap_objective=UNREACHABLE))
        stack.enter_context(fleet.drained("prefill-1", "decode-1"))
        with fleet.drained(p.id):
            stream = stack.enter_context(d.http.stream("POST", "/v1/completions", json=endless))
            lines = stream.iter_lines()
            next(lines)
        counted = counting(fleet)
        with (
            frozen([*p.engine_processes, *d.engine_processes]),
            fleet.policy(first_token_objective=objective_for_tails(p, d, length)),
        ):
            yield counted


def ask_until_refused(fleet, client, bodies):
    """Send each once the one before has been planned."""

    def active():
        return sum(record.active_requests for record in fleet.records())

    def is_planned():
        assert active() > before or asked[-1].done()

    asked = []
    for body in bodies:
        before = active()
        asked.append(background(client.post, "/v1/completions", json=body))
        eventually(is_planned)
        if asked[-1].done():
            break
    return asked


@pytest.mark.matrix
def test_a_pair_a_tail_and_a_refusal_as_the_queue_grows(fleet, plain):
    """The engines are frozen until all is planned, so the queue does not depend on their speed."""
    p, d, length = fleet["prefill-0"], fleet["decode-0"], 3900
    bodies = [greedy(token_ids(length, f"queue {n}"), 4) for n in range(20)]
    with contextlib.ExitStack() as stack:
        counted = eventually(
            lambda: stack.enter_context(frozen_for_tails(fleet, p, d, length)), timeout=400
        )
        asked = ask_until_refused(fleet, d.http, bodies)
    *responses, refusal = (each.result() for each in asked)

    assert (refusal.status_code, int(refusal.headers["retry-after"]) >= 1) == (429, True)
    assert "first token was forecast" in refusal.text
    transfers = []
    for body, response in zip(bodies, responses, strict=False):
        (answer := Answer(response.headers)).add(response.json())
        assert_equal(answer, ask(plain.http, body))
        if "x-kvrelay-transfer-id" in answer.headers:
            transfers.append(fleet.transfer(answer))
    heads = [transfer for transfer in transfers if transfer.end_token < length]
    print([transfer.end_token for transfer in transfers])
    assert_pulled(transfers[0], length)
    assert heads
    for head in heads:
        assert head.state == types.TRANSFER_STATE_COMPLETED and head.end_token % BLOCK == 0
        assert (head.tokens_pulled, head.tokens_recomputed) == (head.end_token, 0)

    def computed_once():
        counts = counted()
        assert counts[d.id][1] == sum(transfer.end_token for transfer in transfers)
        assert counts[d.id][0] >= sum(length - head.end_token for head in heads)
        assert counts[p.id][0] + counts[d.id][0] == len(responses) * length

    eventually(computed_once, timeout=20)
