"""How much of a transfer is exposed in models whose layers do not all fire vLLM's hooks.

Only the makers' vLLM runs these models, so the engines are those of `.venv-newest`.
"""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.figures import Figure, percent
from benchmarks.network import in_private_network
from benchmarks.systems import LINKS, Testbed, set_link
from tests.engines.answers import ask, greedy, token_ids
from tests.engines.checks import assert_pulled
from tests.engines.fleet import Fleet
from tests.engines.models import tiny_args, tiny_model

ROUNDS, TOKENS, LAYERS, LINK = 3, 1024, 6, "200 Mbit/s"
MODES = ("layer", "chunk")
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"] * (LAYERS // 2),
    **{"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
}
MODELS = {"sparse": ("sparse", {}, 0), "hybrid": ("gated-delta", _HYBRID, 1)}
"""Each one's family and settings, and how many of its prompt's tokens do not move."""
_ROOT = Path(__file__).parents[1]


def run(logs):
    command = [_ROOT / ".venv-newest/bin/python", "-m", __name__, logs]
    subprocess.run(command, check=True, cwd=_ROOT)
    figures, table = [], f"At {LINK}, with {LAYERS} layers"
    for name, times in json.loads((logs / "times.json").read_text()).items():
        figures += [Figure(f"{name}: {what}", "ms", ms, table=table) for what, ms in times.items()]
        hidden = times["exposed by layer"], times["wire"]
        figures.append(percent(f"{name}: by layer / wire", *hidden, at_most=100 / 3, table=table))
    return figures


def measure(logs, family, settings, spared):
    model, times = tiny_model(family, num_hidden_layers=LAYERS, **settings), defaultdict(list)
    length = TOKENS + spared
    logs.mkdir()
    with Testbed(logs, model) as bed:
        bed.systems.append(fleet := bed.own(Fleet(logs)))
        # One step, so that only layers can overlap. To cache a state, vLLM would end a step early.
        args = [*tiny_args(blocks=128, chunk=TOKENS), "--no-enable-prefix-caching"]
        p, d = (fleet.serve(name, model, args, proxied=False) for name in ("prefill-0", "decode-0"))
        bed.wait_ready()
        ask(d.http, greedy(token_ids(length, "warm-up"), 1))
        set_link(LINK)
        for mode, seed in ((mode, f"{mode} {n}") for n in range(ROUNDS) for mode in MODES):
            with (
                fleet.policy(overlap=f"OVERLAP_{mode.upper()}"),
                bed.prefilling(p.engine_processes),
            ):
                transfer = fleet.transfer(ask(d.http, greedy(token_ids(length, seed), 1)))
            assert_pulled(transfer, length, spared=spared)
            times[f"exposed by {mode}"].append(transfer.exposed_ms)
            if mode == "layer":
                [chunk] = transfer.attempts[0].chunks
                times["prefill"].append(max(chunk.layer_computed_ms) - chunk.compute_start_ms)
                times["wire"].append(transfer.bytes_pulled * 8 / LINKS[LINK] / 1000)
        fleet.assert_clean()
    return dict(sorted(times.items()))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    found = {name: in_private_network(measure, folder / name, *it) for name, it in MODELS.items()}
    (folder / "times.json").write_text(json.dumps(found))
