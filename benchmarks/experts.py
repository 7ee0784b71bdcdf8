"""What leaving Granite's experts to an FFN worker saves in memory, and costs in time.

Two plain engines and the whole pool do not fit in memory at once. So two plain engines run first,
and then one of them stays to take turns with two attention engines that share a worker.
"""

import contextlib
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.figures import Figure, percent
from benchmarks.systems import pin, two_cores
from tests.engines.answers import STREAMED, ask, assert_equal, greedy, token_ids
from tests.engines.experts.pool import TOKENS, PooledFleet, total
from tests.engines.fleet import Engine
from tests.engines.models import GRANITE_LAYERS, engine_args, granite_shaped, tiny_model
from tests.engines.processes import family

STEP_ROUNDS, STEPS = 15, 10
PREFILL_ROUNDS, PROMPT = 3, 256
THROUGHPUT_ROUNDS, CLIENTS, ANSWER = 2, 16, 24
BLOCKS = 24
TINY_BLOCKS = BLOCKS * 48
"""As many bytes: a token takes 2 KiB of KV in the tiny model, and 96 KiB in Granite."""
TINY_WEIGHTS = 15
"""In MiB: its checkpoint's 11, and the two embeddings of 2 that vLLM packs copies of."""


def run(logs):
    model = granite_shaped()
    args, tiny = engine_args(512, BLOCKS, max_len=1024), tiny_model("moe")
    with contextlib.ExitStack() as stack:

        def own(thing):
            return stack.enter_context(contextlib.closing(thing))

        plain, second = (own(Engine(logs / f"plain-{n}.log", model, args)) for n in range(2))
        bare = own(Engine(logs / "bare.log", tiny, engine_args(512, TINY_BLOCKS, max_len=1024)))
        for engine in (plain, second, bare):
            engine.wait_ready()
        runtime = resident(bare) - TINY_WEIGHTS
        plain_weights = resident(plain) - runtime
        bare.close()
        plain_throughput = throughput([plain.http, second.http])
        plain_memory = resident(plain, second)
        second.close()

        fleet = own(PooledFleet(logs))
        fleet.add_workers(1, model, args)
        engines = [fleet.attend(f"decode-{n}", model, args) for n in range(2)]
        fleet.wait_ready()
        our_weights = [megabytes(engine.engine_processes) - runtime for engine in engines]
        our_throughput = throughput([engine.http for engine in engines])
        our_memory = resident(fleet.control, *engines, *fleet.workers)
        with on_one_core():
            steps = take_turns(plain, fleet, STEP_ROUNDS, 2, STEPS + 1)
            prefills = take_turns(plain, fleet, PREFILL_ROUNDS, PROMPT, 1)
        fleet.assert_clean()

    return [
        *compare("weights resident in an engine", "MiB", our_weights, [plain_weights] * 2, 15),
        *compare("memory of two engines", "MiB", [our_memory], [plain_memory], 100),
        *compare("decode step", "ms", *steps, 125),
        *compare(f"prefill of {PROMPT} tokens", "ms", *prefills),
        *compare("throughput of two engines", "tokens/s", our_throughput, plain_throughput),
    ]


def compare(row, unit, ours, theirs, at_most=None):
    table = "Granite with remote experts"
    return [
        Figure(f"{row}: plain vLLM", unit, theirs, table=table),
        Figure(f"{row}: remote experts", unit, ours, table=table),
        percent(f"{row}: remote / plain", ours, theirs, at_most=at_most, table=table),
    ]


def resident(*parts):
    return megabytes([process for part in parts for process in family(part.popen.pid)])


def megabytes(processes):
    """Private and shared memory, each page counted once, without mapped files."""
    rollups = (Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in processes)
    sizes = re.findall(r"^Pss_(?:Anon|Shmem): +(\d+) kB", "".join(rollups), re.MULTILINE)
    return sum(map(int, sizes)) / 1024


def throughput(clients):
    """Generated tokens a second with both cores, after a round that warms up."""

    def one_round(seed, steps):
        prompts = [token_ids(16, f"{seed} {n}") for n in range(CLIENTS)]
        bodies = [greedy(prompt, steps, logprobs=None) for prompt in prompts]
        began = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as threads:
            answers = list(threads.map(ask, clients * CLIENTS, bodies))
        return sum(answer.usage[1] for answer in answers) / (time.perf_counter() - began)

    one_round("warm-up", 2)
    return [one_round(n, ANSWER) for n in range(THROUGHPUT_ROUNDS)]


@contextlib.contextmanager
def on_one_core():
    """Every process of both systems shares one core, and the client has the other."""
    client_core, core = two_cores()
    allowed = os.sched_getaffinity(0)
    pin(family(os.getpid()), core)
    os.sched_setaffinity(0, {client_core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def take_turns(plain, fleet, rounds, prompt_tokens, answer_tokens):
    """Our times and plain vLLM's, in short turns so that both meet the same machine."""
    ours, theirs = [], []
    for n in range(1 + rounds):
        body = greedy(token_ids(prompt_tokens, f"turn {n}"), answer_tokens, **STREAMED)
        with fleet.counting() as growth:
            answer = timed(fleet["decode-0"].http, body, ours)
        assert_equal(answer, timed(plain.http, body, theirs))
        assert total(growth)[TOKENS] == (prompt_tokens + answer_tokens - 1) * GRANITE_LAYERS
    return ours[1:], theirs[1:]  # The first turn warms up.


def timed(client, body, times):
    """Note the milliseconds between an answer's tokens, or until its only one."""
    arrivals = {0: time.perf_counter()}

    def note(so_far):
        arrivals.setdefault(len(so_far.tokens), time.perf_counter())

    answer = ask(client, body, note)
    last = max(arrivals)
    first = min(arrivals.keys() - {0, last}, default=0)
    times.append(1000 * (arrivals[last] - arrivals[first]) / (last - first))
    return answer
