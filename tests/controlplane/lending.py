"""A `Scenario` whose engines can lend and borrow, around one long conversation."""

import itertools

from kvrelay.v1.types_pb2 import FEATURE_LOANS
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario

HISTORY, TURN = 160 * m.BLOCK, 192 * m.BLOCK
"""The conversation's tokens so far, and with a long tool result after them."""
ENGINE = {"blocks": 2000, "features": [FEATURE_LOANS]}


class Lending(Scenario):
    """Its gateway is g. Every engine has reported an empty cache."""

    def __init__(self, *names, **policy):
        self._sequences = {}
        super().__init__("g", *names, **policy)

    def join(self, name, *state, **fields):
        lines = super().join(name, *state, **ENGINE | fields)
        self._sequences[name] = itertools.count(2)
        self.say(name, m.cache(1, complete=True))
        return lines

    def holds(self, name, tokens=HISTORY):
        self.say(name, m.cache(next(self._sequences[name]), m.prefix(1, tokens)))

    def ask(self, request_id="r1", tokens=TURN, gateway="g", **fields):
        return self.say(gateway, m.ask(request_id, tokens, prefix=m.prefix(1, tokens), **fields))

    def chain(self, gateway="g"):
        """The instances of the latest plan, from first to last. A lender is in brackets."""
        names = [
            f"({leg.prefill})" if leg.cached_only else leg.prefill for leg in self.sources(gateway)
        ]
        return " ".join([*names, self.sent("pairing", gateway)[-1].decode])

    def sources(self, gateway="g"):
        pairing = self.sent("pairing", gateway)[-1]
        return [*pairing.earlier_legs, pairing.prefill] if pairing.HasField("prefill") else []

    def claimed(self, name):
        """The tokens for which admission has counted blocks on an instance."""
        return self.cluster._ledger[name].blocks * m.BLOCK
