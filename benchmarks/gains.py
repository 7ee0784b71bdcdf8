"""What kvrelay gains and loses beside plain replicas, as the published tables have it.

The README's plot is drawn from the page, since its figures need not come from one run.
"""

import re

from benchmarks.tables import cell


def gains(page):
    """For each case, how many times better kvrelay is."""

    def figure(slot, row, column="median (range)"):
        return float(re.match(r"[\d,.]+", cell(page, slot, row, column))[0].replace(",", ""))

    def throughput(system):
        return figure("token_gaps", "output throughput", system)

    def goodput(gap):
        return [
            figure("goodput", mix, gap) for mix in ("prefill-heavy", "balanced", "decode-heavy")
        ]

    def replayed(measure):
        return 1 / figure("agent_replay", f"{measure}, kvrelay / two replicas")

    wider = goodput("middle gap") + goodput("loose gap")
    return {
        "Chat beside long prompts: p99 gap between tokens": figure(
            "token_gaps", "p99 gap of two replicas / kvrelay's"
        ),
        "A tight token gap: requests a second, best mix": max(goodput("tight gap")),
        "A long prompt on idle engines: first token": figure(
            "stripes", "striped, sooner than that by"
        ),
        "Coding agents: p95 first token": replayed("p95 first token of later turns"),
        "Coding agents: tokens computed": replayed("tokens computed"),
        "Wider token gaps: requests a second, best case": max(wider),
        "Coding agents, at light load: p99 gap between tokens": figure(
            "agent_replay", "p99 gap between tokens, two replicas / kvrelay"
        ),
        "Chat beside long prompts, no objectives: throughput": throughput("kvrelay")
        / throughput("two replicas"),
        "A tight token gap: requests a second, worst mix": min(goodput("tight gap")),
        "Wider token gaps: requests a second, worst case": min(wider),
    }
