"""Gaps between tokens while long prompts arrive, beside two plain replicas on the same cores."""

import contextlib
from collections import defaultdict

from benchmarks.figures import Figure
from benchmarks.network import in_private_network
from benchmarks.router import Router
from benchmarks.systems import CHUNK, Relay, Testbed
from tests.engines.checks import TRANSFERRED
from tests.engines.models import smollm_shaped
from tests.engines.processes import eventually, family

ROUNDS = 3
CLIENTS, REQUESTS, PROMPT, OUTPUT = 4, 8, 1000, 64
SMALL_CHUNK = 128
REPLICAS, TUNED = "two replicas", f"two replicas, {SMALL_CHUNK}-token chunks"
MEASURES = {
    "p99 gap between tokens": ("p99_itl_ms", "ms"),
    "median gap between tokens": ("median_itl_ms", "ms"),
    "median time to first token": ("median_ttft_ms", "ms"),
    "p99 time to first token": ("p99_ttft_ms", "ms"),
    "output throughput": ("output_throughput", "tokens/s"),
}


class Replicas:
    """Two plain engines on a core each, which vllm-router takes in turn."""

    def __init__(self, bed, name, chunk):
        self._bed, self.name, self._chunk = bed, name, chunk
        self._engines = [bed.engine(f"replica-{chunk}-{n}", bed.args(chunk)) for n in range(2)]
        bed.systems.append(self)

    def wait_ready(self):
        for engine in self._engines:
            engine.wait_ready()
        urls = [engine.url for engine in self._engines]
        log = self._bed.logs / f"router-{self._chunk}.log"
        self._router = self._bed.own(Router.balancing(log, urls))
        self._router.wait_ready()

    @contextlib.contextmanager
    def serving(self, tokens):
        with self._bed.prefilling(family(self._engines[0].popen.pid)):
            yield self._router.url


class Disaggregated(Relay):
    @contextlib.contextmanager
    def serving(self, tokens):
        def all_moved():
            # A prompt is sent as text, which may tokenize a little shorter.
            assert self.decode.engine_metrics()[TRANSFERRED] - before >= 0.99 * tokens

        before = self.decode.engine_metrics()[TRANSFERRED]
        with self._bed.prefilling(self.prefill.engine_processes):
            yield self.decode.url
        eventually(all_moved, timeout=10)


def run(logs):
    return figures(in_private_network(measure, logs, smollm_shaped(), ROUNDS))


def measure(logs, model, rounds):
    results = defaultdict(list)
    with Testbed(logs, model) as bed:
        ours = Disaggregated(bed)
        systems = [Replicas(bed, REPLICAS, CHUNK), ours, Replicas(bed, TUNED, SMALL_CHUNK)]
        bed.wait_ready()
        for system in systems:
            # An engine compiles its kernels anew for each batch size that it meets.
            bench_serve(bed, system, seed=rounds, requests=CLIENTS, prompt=300, output=40)
        for n in range(rounds):
            for system in reversed(systems) if n % 2 else systems:
                results[system.name].append(bench_serve(bed, system, seed=n))
        ours.fleet.assert_clean()
    return dict(results)


def bench_serve(bed, system, seed, requests=REQUESTS, prompt=PROMPT, output=OUTPUT):
    """`vllm bench serve`, through the two calls that its command makes: one import serves all."""
    from vllm.benchmarks.serve import add_cli_args, main
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    add_cli_args(parser := FlexibleArgumentParser())
    args = ["--model", bed.model, "--served-model-name", "smollm", "--dataset-name", "random"]
    args += ["--random-input-len", prompt, "--random-output-len", output, "--ignore-eos"]
    args += ["--num-prompts", requests, "--max-concurrency", CLIENTS, "--seed", seed]
    args += ["--temperature", 0, "--ready-check-timeout-sec", 0, "--disable-tqdm"]
    with (
        (bed.logs / "bench-serve.log").open("a") as log,
        contextlib.redirect_stdout(log),
        system.serving(requests * prompt) as url,
    ):
        result = main(parser.parse_args([*map(str, args), "--base-url", url]))
    assert (result["completed"], result["total_output_tokens"]) == (requests, requests * output)
    return {key: float(result[key]) for key, _ in MEASURES.values()}


def figures(results):
    def lower_than(name, **target):
        pairs = zip(results[name], results[Relay.name], strict=True)
        factors = [theirs["p99_itl_ms"] / ours["p99_itl_ms"] for theirs, ours in pairs]
        return Figure(f"p99 gap of {name} / kvrelay's", "times", factors, **target)

    return [
        *(
            Figure(f"{row}: {name}", unit, [r[key] for r in results[name]], table="Under load")
            for row, (key, unit) in MEASURES.items()
            for name in (Relay.name, REPLICAS, TUNED)
        ),
        lower_than(REPLICAS, at_least=5),
        lower_than(TUNED),
    ]
