"""The first token of a striped prompt, beside the same cluster unstriped and one plain engine."""

from collections import defaultdict
from statistics import median

import numpy as np

from benchmarks.figures import Figure, noise, percent
from benchmarks.network import in_private_network
from benchmarks.stripes import simulation
from benchmarks.stripes.engines import Cluster
from benchmarks.stripes.simulation import Deployment
from benchmarks.systems import CHUNK, LAYERS, LINKS, TOKEN_BYTES, Plain, Testbed, set_link
from kvrelay_core.step_times import StepTimes
from tests.engines.answers import token_ids
from tests.engines.models import BLOCK, smollm_shaped

ROUNDS = 5
SHORT, LONG = 1000, 4000
FAST = "unshaped"
FAST_BITS_PER_SECOND = 20e9
"""What the simulation takes loopback to carry."""
CLIENTS, PROMPTS, PROMPT_TOKENS = 4, 12, 1000
"""The load that saturates both prefill engines."""
OFF, ON = "max_stripes=1", "max_stripes=2"
SETTINGS = {OFF: 1, ON: 2}

GPU_TOKENS, GPU_RINGS, GPU_LINKS = 128_000, (4, 8), (25, 100, 400)
# The shapes are those of Llama 3 with 16-bit caches. The speeds are assumptions: those of
# `projection` for a token, and 400 TFLOP/s on each GPU for attention.
GPUS = {
    "8B, 1 GPU": Deployment(
        StepTimes(per_token=1 / 25_000, per_pair=1.3e-9), 32, 32 * 4096, 16, 8192, 0.008
    ),
    "70B, 4 GPUs": Deployment(
        StepTimes(per_token=1 / 11_000, per_pair=1.6e-9), 80, 80 * 4096, 16, 8192, 0.02
    ),
}


def run(logs):
    timings, loads = in_private_network(measure, logs, smollm_shaped(), ROUNDS)
    return [*first_tokens(timings), *throughput(loads), *simulated(timings)]


def measure(logs, model, rounds):
    """Each round's timing by system, link and length, and each round's load by setting."""
    timings, loads = defaultdict(list), defaultdict(list)
    with Testbed(logs, model) as bed:
        plain, cluster = Plain(bed), Cluster(bed)
        bed.wait_ready()
        plain.time(token_ids(CHUNK + 1, "warm-up"), FAST)
        for link in reversed(LINKS):
            set_link(link)
            # The planner learns a link from the transfers that cross it.
            cluster.time(token_ids(LONG, f"warm-up {link}"), SETTINGS[OFF])
            cluster.time(token_ids(SHORT, f"warm-up {link}"), SETTINGS[ON])
            for n in range(rounds):
                settings = list(SETTINGS)[:: -1 if n % 2 else 1]
                for length in (SHORT, LONG):
                    for name in settings:
                        prompt = token_ids(length, f"{link} {n} {name}")
                        timing = cluster.time(prompt, SETTINGS[name])
                        timings[name, link, length].append(timing)
                        if (name, link) == (ON, FAST):
                            timings[Plain.name, link, length].append(plain.time(prompt, link))
                            assert timing.text == timings[Plain.name, link, length][-1].text
                for name in settings if link == FAST else ():
                    prompts = [token_ids(PROMPT_TOKENS, f"{n} {name} {i}") for i in range(PROMPTS)]
                    loads[name].append(cluster.saturate(prompts, CLIENTS, SETTINGS[name]))
        cluster.fleet.assert_clean()
    return dict(timings), dict(loads)


def _ms(timings):
    return [timing.first_token for timing in timings]


def _sooner(name, ours, theirs, **options):
    return Figure(name, "times", [b / a for a, b in zip(ours, theirs, strict=True)], **options)


def first_tokens(timings):
    margin = round(noise(*(_ms(it) for key, it in timings.items() if key[0] == OFF)), 1)
    table = "Time to first token"
    for link in reversed(LINKS):
        for length in (SHORT, LONG):
            row, striped = f"{link}, {length:,} tokens", timings[ON, link, length]
            off, on = _ms(timings[OFF, link, length]), _ms(striped)
            least = 1.6 if (link, length) == (FAST, LONG) else round(100 / (100 + margin), 2)
            yield Figure(f"{row}: {OFF}", "ms", off, table=table)
            yield Figure(f"{row}: {ON}", "ms", on, table=table)
            yield _sooner(f"{row}: sooner by", on, off, at_least=least, table=table)
            share = 100 * sum(timing.is_striped for timing in striped) / len(striped)
            yield Figure(f"{row}: rounds striped", "%", [share], table=table)
            yield Figure(f"{row}: exposed", "ms", [it.exposed for it in striped], table=table)
    plain, on = (_ms(timings[system, FAST, LONG]) for system in (Plain.name, ON))
    yield Figure(f"one plain engine, {LONG:,} tokens", "ms", plain)
    yield _sooner("striped, sooner than that by", on, plain, at_least=1.6)
    yield Figure(f"noise, from the rounds of {OFF}", "%", [margin])


def throughput(loads):
    off, on = ([rate for rate, _ in loads[name]] for name in (OFF, ON))
    yield Figure(f"prompt tokens at saturation, {OFF}", "/s", off)
    yield percent(f"the same, {ON} / {OFF}", on, off, at_least=97)
    yield Figure(f"prompts striped, of {PROMPTS}", "", [striped for _, striped in loads[ON]])


def simulated(timings):
    """The simulation is told only how long the plain engine takes for the two lengths."""
    seconds = [median(_ms(timings[Plain.name, FAST, n])) / 1000 for n in (SHORT, LONG)]
    per_token, per_pair = np.linalg.solve([[n, n * n / 2] for n in (SHORT, LONG)], seconds)
    times = StepTimes(per_token=per_token, per_pair=per_pair)
    measured = Deployment(times, LAYERS, TOKEN_BYTES, BLOCK, CHUNK, last_token=0)
    errors = defaultdict(list)
    for (name, link, length), rounds in timings.items():
        speed = 1e6 * LINKS[link] if LINKS[link] else FAST_BITS_PER_SECOND
        for timing in rounds if name in SETTINGS else ():
            engines = 1 + timing.is_striped
            predicted = simulation.first_token(measured, length, engines, speed, shared_link=True)
            errors[timing.is_striped].append(100 * (1000 * predicted / timing.first_token - 1))
    yield Figure("the simulation's error, over the striped rounds", "%", errors[True])
    yield Figure("the simulation's error, over the others", "%", errors[False])

    table = f"SIMULATED first token of {GPU_TOKENS:,} tokens"
    for name, deployment in GPUS.items():
        for gigabits in GPU_LINKS:
            row = f"{name} an engine, {gigabits} Gbit/s"
            alone, *rings = (
                simulation.first_token(deployment, GPU_TOKENS, engines, 1e9 * gigabits)
                for engines in (1, *GPU_RINGS)
            )
            yield Figure(f"{row}: one engine", "s", [alone], table=table)
            for engines, seconds in zip(GPU_RINGS, rings, strict=True):
                column = f"{row}: {engines} engines, sooner by"
                yield _sooner(column, [seconds], [alone], table=table)
