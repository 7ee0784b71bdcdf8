"""Strategies, which decide how instances are compared. The policy's `strategy` names one.

To add a strategy:

1. Write `NAME.py` in this package, with a subclass of `Strategy` and an instance of it called
   `STRATEGY`. `least_loaded.py` is the smallest example.
2. Add NAME to `STRATEGIES` in `base/policy.py`.

`kvrelay control --strategy NAME` and `kvrelay policy set strategy=NAME` then accept it.

A strategy only compares. Before asking it, the planner has left out the instances that are not
ready, have no room for the prompt, or have already failed the request. If it `uses_prefix_cache`,
an instance that could borrow a longer prefix comes twice: as it is, and with that `loan`.
"""

import importlib
from typing import Protocol

from kvrelay_controlplane.base.policy import STRATEGIES
from kvrelay_controlplane.fleet.candidates import Phase
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Account
from kvrelay_controlplane.planning.pair_search import PairSearch
from kvrelay_controlplane.planning.plan import Candidate, Plan
from kvrelay_controlplane.planning.request import Request


class Strategy(Protocol):
    """Orders instances, scores them for a request, and chooses a plan from the scores.

    A subclass must define `label`, `order` and `score`. The other methods have defaults, which take
    the lowest scores. All of them run for every request, and none may do I/O, read a clock or draw
    a random number. Every list of candidates comes sorted by score, lowest first.
    """

    label: str
    """Begins the explanation of each choice in `kvrelay transfers get`."""
    uses_prefix_cache: bool = False
    """Whether the prompt is looked up in the prefix index, to fill in `Candidate.cached`."""

    def order(self, phase: Phase, instance: Instance, account: Account, slowdown: float) -> float:
        """How busy an instance is, for no request in particular. Lower is better.

        This makes the shortlist, and `score` picks from it. Among more than `SMALL_SET` instances,
        only those of lowest order, and some that have the prompt cached, get scored.

        The result is truncated to a whole number from 0 to 2**24 - 1, so all negative values tie.
        It is asked for again when the instance's account, free blocks, slowdown or status change.
        `slowdown` is the time that the instance takes to prefill, as a multiple of the typical.
        """

    def score(self, request: Request, phase: Phase, candidate: Candidate) -> float:
        """The cost of giving this phase of the request to this candidate. Lower is better."""

    def choose_pair(
        self, search: PairSearch, sources: list[Candidate], sinks: list[Candidate], why: str
    ) -> Plan | None:
        """The best plan from one of `sources` to one of `sinks`, or None if no link is usable.

        `why` begins the explanation. It is `label`, unless the pair is to probe a link.
        """
        if not (found := search.cheapest_pair(sources, sinks)):
            return None
        source, sink, cost = found
        choice = f"{why}: {_describe(source, len(sources))} and {_describe(sink, len(sinks))}"
        return Plan.pair(source, sink, search.request.prompt_tokens, choice, cost)

    def choose_engine(self, search: PairSearch, candidates: list[Candidate]) -> Candidate:
        """The candidate that answers a request which has to run on one engine."""
        return candidates[0]

    def prefer_one_engine(
        self, search: PairSearch, candidates: list[Candidate], pair: Plan | None
    ) -> Plan | None:
        """A plan on one of `candidates` alone that beats `pair`, or None to disaggregate.

        `pair` is None if no source has room, or no candidate lacks enough to be worth a transfer.
        """
        return None


def load_strategies() -> dict[int, Strategy]:
    """Every registered strategy, by the number that stands for it in the policy."""
    modules = {n: importlib.import_module(f"{__name__}.{name}") for name, n in STRATEGIES.items()}
    return {number: module.STRATEGY for number, module in modules.items()}


def _describe(candidate: Candidate, candidates: int) -> str:
    load = f"requests {len(candidate.account.claims)}, blocks {candidate.account.blocks}"
    return f"{candidate.instance.id} ({load}, candidates {candidates})"
