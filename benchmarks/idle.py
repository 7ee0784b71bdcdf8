"""What an idle 1P+1D cluster costs, beside a plain engine that idles at the same time."""

import contextlib
import time
from pathlib import Path

from benchmarks.figures import Figure
from tests.engines.answers import greedy, token_ids
from tests.engines.checks import check_batch
from tests.engines.fleet import Engine, Fleet
from tests.engines.models import tiny_args, tiny_model
from tests.engines.processes import family

ROUNDS, SECONDS = 5, 10


def nanoseconds(processes):
    """The scheduler's exact count. Ticks of 10 ms are too coarse for so little."""
    stats = (stat for p in processes for stat in Path(f"/proc/{p.pid}/task").glob("*/schedstat"))
    return {stat: int(stat.read_text().split()[0]) for stat in stats}


def percent_of_a_core(*groups):
    before = [nanoseconds(group) for group in groups]
    time.sleep(SECONDS)
    return [
        sum(now - then.get(thread, 0) for thread, now in nanoseconds(group).items()) / SECONDS / 1e7
        for group, then in zip(groups, before, strict=True)
    ]


def run(logs):
    with (
        contextlib.closing(Engine(logs / "plain.log", tiny_model(), tiny_args())) as plain,
        contextlib.closing(Fleet(logs)) as fleet,
    ):
        instances = [fleet.serve(n, tiny_model(), tiny_args()) for n in ("prefill-0", "decode-0")]
        fleet.wait_ready()
        plain.wait_ready()
        check_batch(fleet, plain, [greedy(token_ids(1000, "so that every thread exists"))])
        engines = [process for instance in instances for process in instance.engine_processes]
        parts = [p for part in (fleet.control, *instances) for p in family(part.popen.pid)]
        ours = [process for process in parts if process not in engines]
        time.sleep(SECONDS)
        rounds = [percent_of_a_core(ours, engines, family(plain.popen.pid)) for _ in range(ROUNDS)]

    own, _, alone = zip(*rounds, strict=True)
    added = [both - len(instances) * one for _, both, one in rounds]
    unit = "% of a core"
    return [
        Figure("the control plane and two sidecars", unit, own),
        Figure("added to two engines by connectors and probes", unit, added),
        Figure("all of kvrelay", unit, list(map(sum, zip(own, added, strict=True))), at_most=2),
        Figure("one plain engine", unit, alone),
    ]
