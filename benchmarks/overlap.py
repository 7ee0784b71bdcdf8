"""How much of a transfer each --overlap setting and each transport leaves exposed."""

from collections import defaultdict

from benchmarks.figures import Figure, percent
from benchmarks.network import in_private_network
from benchmarks.systems import AVX2, Relay, Testbed
from tests.engines.answers import token_ids
from tests.engines.models import smollm_shaped

ROUNDS, PROMPT = 3, 1000
MODES = ("layer", "chunk", "none")
# The most that `layer` may leave of what `none` leaves, in percent, by transport and link.
TARGETS = {"tcp": {"200 Mbit/s": 3, "unshaped": None}, "nixl": {"200 Mbit/s": 5}}


def run(logs):
    model = smollm_shaped()
    return [
        figure
        for transport in TARGETS
        for figure in in_private_network(measure, logs, model, transport)
    ]


def measure(logs, model, transport):
    with Testbed(logs, model, AVX2) as bed:
        ours = Relay(bed, transport)
        bed.wait_ready()
        ours.time(token_ids(PROMPT, "warm-up"), "unshaped")
        figures = [
            figure
            for link, target in TARGETS[transport].items()
            for figure in rounds(ours, f"{transport}, {link}", link, target)
        ]
        ours.fleet.assert_clean()
        return figures


def rounds(ours, row, link, target):
    exposed, table = defaultdict(list), "Exposed transfer, by --overlap"
    for n in range(ROUNDS):
        for mode in MODES:
            with ours.fleet.policy(overlap=f"OVERLAP_{mode.upper()}"):
                timing = ours.time(token_ids(PROMPT, f"{link} {mode} {n}"), link)
            exposed[mode].append(timing.exposed)
    layer, none = exposed["layer"], exposed["none"]
    return [
        *(Figure(f"{row}: {mode}", "ms", exposed[mode], table=table) for mode in MODES),
        percent(f"{row}: layer / none", layer, none, at_most=target, table=table),
    ]
