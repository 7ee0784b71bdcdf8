"""How much of a transfer each --overlap setting leaves exposed, on real engines."""

import contextlib
import os
import time
from collections import defaultdict

from huggingface_hub import snapshot_download

from benchmarks.figures import Figure, percent
from benchmarks.network import in_private_network, limit_loopback
from tests.engines.answers import ask, greedy, token_ids
from tests.engines.checks import assert_pulled
from tests.engines.fleet import Fleet
from tests.engines.models import SMOLLM, engine_args

MODES = ("layer", "chunk", "none")
PROMPT, CHUNK = 1000, 512


def run(logs):
    model = snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    return in_private_network(measure, logs, model)


def measure(logs, model):
    with contextlib.closing(Fleet(logs, {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"})) as fleet:
        for name in ("prefill-0", "decode-0"):
            fleet.serve(name, model, engine_args(CHUNK), proxied=False)
        fleet.wait_ready()
        for instance, core in zip(fleet.instances.values(), os.sched_getaffinity(0), strict=False):
            instance.pin_engine(core)
        one_request(fleet, "layer", "warm-up")

        figures = rounds(fleet, "loopback", 3)
        limit_loopback("200mbit")
        figures += rounds(fleet, "200 Mbit/s", 5, at_most=3)
        fleet.assert_clean()
        return figures


def rounds(fleet, link, count, **target):
    exposed, first_token = defaultdict(list), defaultdict(list)
    for n in range(count):
        for mode in MODES:
            transfer, seconds = one_request(fleet, mode, f"{link} {n}")
            exposed[mode].append(transfer.exposed_ms)
            first_token[mode].append(seconds)
    return [
        *(Figure(f"{link}: exposed, {mode}", "ms", exposed[mode]) for mode in MODES),
        percent(f"{link}: exposed, chunk / none", exposed["chunk"], exposed["none"]),
        percent(f"{link}: exposed, layer / none", exposed["layer"], exposed["none"], **target),
        *(Figure(f"{link}: first token, {mode}", "s", first_token[mode]) for mode in MODES),
    ]


def one_request(fleet, mode, seed):
    with fleet.policy(overlap=f"OVERLAP_{mode.upper()}"):
        start = time.perf_counter()
        answer = ask(fleet["decode-0"].http, greedy(token_ids(PROMPT, f"{mode} {seed}"), 1))
        seconds = time.perf_counter() - start
    transfer = fleet.transfer(answer)
    assert_pulled(transfer, PROMPT)
    return transfer, seconds
