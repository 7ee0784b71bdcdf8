"""Goodput on real engines: kvrelay under objectives, beside two replicas tuned for each cell.

KVRELAY_BENCH_ROUNDS sets the number of rounds. The first takes twice as long as the others, because
it also tunes the replicas.
"""

import itertools
import json
import os
import statistics
from collections import defaultdict
from functools import partial

from benchmarks.goodput import simulation
from benchmarks.goodput.cells import (
    FIRST_TOKEN,
    GAPS,
    MIXES,
    Objectives,
    Search,
    arrivals,
    attainment,
)
from benchmarks.goodput.engines import POLICIES, Testbed, median_between
from benchmarks.goodput.report import OURS, REPLICAS, SHIFT, SPLIT, Samples, figures
from benchmarks.systems import CHUNK
from tests.engines.models import smollm_shaped

LAYERS, SECONDS = 4, 15
"""Few of SmolLM2's layers, so that a trial of this length has enough requests."""
OTHER_STEPS = (0.8, 1.25)
"""Besides the step that the simulation finds best for the replicas, they try these multiples."""
SHIFTING, SHIFT_GAP = ("prefill-heavy", "decode-heavy"), "middle"
OVERLOADED, OVERLOAD = ("prefill-heavy", "middle"), 3


def run(logs):
    with Testbed(logs, smollm_shaped(LAYERS)) as bed, (logs / "trials.jsonl").open("w", 1) as log:
        bed.start()
        comparison = Comparison(bed, log)
        for number in range(int(os.environ.get("KVRELAY_BENCH_ROUNDS", 3))):
            comparison.round(number)
        bed.fleet.assert_clean()
    return figures(comparison.samples)


class Comparison:
    def __init__(self, bed, log):
        self._bed, self._log = bed, log
        self._warm_up()
        self.samples = Samples()
        self._settings, self._policies = {}, {}
        """The replicas' best step and policy for each cell, and that policy for each mix."""
        self._searches = defaultdict(dict)
        """By cell and system, those of the latest round."""

    def round(self, number):
        """Each round has other arrivals, and every system gets the same."""
        self._seed = number
        # The middle gap comes first, since its cell chooses the mix's policy.
        for mix, gap in itertools.product(MIXES, sorted(GAPS, key=lambda gap: gap != "middle")):
            self._cell(mix, gap)
        self._shift()
        self._overload()

    def _warm_up(self):
        """An engine compiles its kernels anew for each batch size that it meets."""
        load = arrivals(MIXES["balanced"], 12, 5, seed=0)
        self._bed.on_replicas(load, None, CHUNK, "round_robin")
        self._bed.on_kvrelay(load, None, Objectives(60, 0.1))

    def _set_objectives(self, gap):
        """They are multiples of what the machine takes now."""
        self._hardware, step, prompt = self._bed.hardware()
        self._objectives = Objectives(FIRST_TOKEN * prompt, GAPS[gap] * step)
        self.samples.steps.append(step)
        self.samples.first_tokens.append(self._objectives.first_token)
        self._note(step=step, prompt=prompt, hardware=str(self._hardware))

    def _cell(self, mix, gap):
        cell, bed = (mix, gap), self._bed
        self._set_objectives(gap)

        def load(rate):
            return arrivals(MIXES[mix], rate, SECONDS, self._seed)

        simulated, step_tokens = simulation.predict(self._hardware, self._objectives, load)
        if cell in self._settings:
            searches = self._searches_again(cell)
        else:
            searches = {it: Search(simulated[it] or 1, bisections=0) for it in (OURS, REPLICAS)}
            policies = [self._policies[mix]] if mix in self._policies else list(POLICIES)
            steps = [min(round(share * step_tokens), CHUNK) for share in OTHER_STEPS]
            searches[REPLICAS] = self._tune(
                *(cell, load, searches[REPLICAS], (step_tokens, policies[-1])),
                lambda best: [(best[0], policy) for policy in policies],
                lambda best: [(tokens, best[1]) for tokens in steps],
            )
            self._policies[mix] = self._settings[cell][1]
        errors = bed.forecast_errors()
        self._alternate(cell, searches, load, {REPLICAS: self._settings[cell]})
        self.samples.errors[cell].append(error := median_between(errors, bed.forecast_errors()))
        self._note(cell=cell, forecast_error=error, simulated=simulated)
        for name, goodput in simulated.items():
            self.samples.simulated[cell][name].append(goodput)

    def _tune(self, cell, load, search, first, *alternatives):
        """Find the replicas' best settings, and return a search that goes on with those.

        Settings tie where all pass, so they are compared at a rate at which the `first` fails. Each
        of `alternatives` gives others to try, from the best so far. The best trial also begins the
        new search, which favours the replicas.
        """
        while not search.is_done:
            search.note(self._trial(cell, REPLICAS, search.rate, load, first))
        rate = search.failing_rate or max(search.trials)
        attained = {first: search.trials[rate]}
        for others in alternatives:
            for settings in others(max(attained, key=attained.get)):
                if settings not in attained:
                    attained[settings] = self._trial(cell, REPLICAS, rate, load, settings)
        best = self._settings[cell] = self.samples.settings[cell] = max(attained, key=attained.get)
        (search := Search(rate, bisections=0)).note(attained[best])
        return search

    def _shift(self):
        """A rate here is a multiple of the replicas' goodput on each half's own mix."""
        cells = [(mix, SHIFT_GAP) for mix in SHIFTING]
        rates = [self._usual_goodput(cell, REPLICAS) for cell in cells]
        self._set_objectives(SHIFT_GAP)

        def load(share):
            halves = enumerate(zip(SHIFTING, rates, strict=True))
            parts = (
                arrivals(MIXES[m], share * r, SECONDS, self._seed, n * SECONDS)
                for n, (m, r) in halves
            )
            return list(itertools.chain(*parts))

        if SHIFT in self._settings:
            searches = self._searches_again(SHIFT)
        else:
            searches = {name: Search(it, bisections=0) for name, it in _FIRST_SHARES.items()}
            first, second = (self._settings[cell] for cell in cells)
            search = searches[REPLICAS]
            searches[REPLICAS] = self._tune(SHIFT, load, search, first, lambda _: [second])
        self._alternate(SHIFT, searches, load, {REPLICAS: self._settings[SHIFT]})

    def _overload(self):
        (mix, gap), search = OVERLOADED, self._searches[OVERLOADED][OURS]
        self._set_objectives(gap)
        objectives, rate = self._objectives, OVERLOAD * self._usual_goodput(OVERLOADED, OURS)
        load = arrivals(MIXES[mix], rate, SECONDS, self._seed)
        served = sorted(self._bed.on_kvrelay(load, objectives.first_token, objectives))
        peak = max(rate * attained for rate, attained in search.trials.items())
        others, longest = served[: (cut := len(served) * 2 // 3)], served[cut:]
        fairness = attainment(longest, objectives) / attainment(others, objectives)
        self.samples.overload.append((rate * attainment(served, objectives) / peak, fairness))
        self._note(overload=self.samples.overload[-1])

    def _usual_goodput(self, cell, system):
        found = statistics.median(self.samples.goodput[cell][system])
        return found or self._searches[cell][system].rate

    def _searches_again(self, cell):
        return {
            system: Search(self._usual_goodput(cell, system), bisections=0)
            for system in self._searches[cell]
        }

    def _alternate(self, cell, searches, load, settings):
        while going := [name for name, search in searches.items() if not search.is_done]:
            for name in reversed(going) if self._seed % 2 else going:
                search = searches[name]
                search.note(self._trial(cell, name, search.rate, load, settings.get(name)))
        self._searches[cell] = searches
        for name, search in searches.items():
            self.samples.goodput[cell][name].append(search.goodput)
        self._note(cell=cell, goodput={name: it.goodput for name, it in searches.items()})

    def _trial(self, cell, system, rate, load, settings):
        """A client leaves only when its first token is long overdue."""
        bed, objectives = self._bed, self._objectives
        patience = 1.5 * objectives.first_token
        if system == REPLICAS:
            step_tokens, policy = settings
            serve = partial(bed.on_replicas, step_tokens=step_tokens, policy=policy)
            relaying_seconds = partial(bed.router_seconds, policy)
        else:
            serve = partial(bed.on_kvrelay, objectives=objectives if system == OURS else (0, 0))
            relaying_seconds = bed.kvrelay_seconds
        tokens, before = bed.tokens(), relaying_seconds()
        served = serve(load(rate), patience)
        relaying = relaying_seconds() - before
        self.samples.relaying[cell][system].append(relaying / len(served))
        self._note(
            cell=cell,
            system=system,
            settings=settings,
            rate=round(rate, 2),
            attained=round(attained := attainment(served, objectives), 3),
            requests=len(served),
            unanswered=sum(it.first_token == float("inf") for it in served),
            late=sum(objectives.first_token < it.first_token < float("inf") for it in served),
            wide=sum(it.token_gap > objectives.token_gap for it in served),
            relaying=round(relaying, 2),
            tokens=[now - then for now, then in zip(bed.tokens(), tokens, strict=True)],
        )
        return attained

    def _note(self, **facts):
        self._log.write(json.dumps(facts) + "\n")


_FIRST_SHARES = {OURS: 1.1, REPLICAS: 0.9, SPLIT: 0.6}
