"""A strategy that plans at random, since the invariants must hold for any plan that has room."""

from kvrelay_controlplane.planning.plan import Plan
from kvrelay_controlplane.planning.strategies import Strategy


class Whim(Strategy):
    """It borrows whenever it can, and so makes chains and cycles that no cost would justify."""

    label = "a whim"
    uses_prefix_cache = True

    def __init__(self, loop):
        self._loop = loop

    def order(self, phase, instance, account, slowdown):
        return 0

    def score(self, request, phase, candidate):
        return self._loop.random.random() - bool(candidate.loan)

    def prefer_one_engine(self, search, candidates, pair):
        if candidates[0].loan and (not pair or self._loop.chance(0.5)):
            return Plan.local(candidates[0], search.request.prompt_tokens, "")
        return None
