"""Choose by load alone, whatever is cached and however fast an instance is."""

from kvrelay_controlplane.fleet.candidates import PREFILL, Phase
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Account
from kvrelay_controlplane.planning.plan import Candidate
from kvrelay_controlplane.planning.request import Request
from kvrelay_controlplane.planning.strategies import Strategy


class LeastLoaded(Strategy):
    label = "least loaded"

    def order(self, phase: Phase, instance: Instance, account: Account, slowdown: float) -> float:
        """Prefill's work grows with the prompts' length, and decode's with their number."""
        return account.blocks if phase is PREFILL else len(account.claims)

    def score(self, request: Request, phase: Phase, candidate: Candidate) -> float:
        return self.order(phase, candidate.instance, candidate.account, slowdown=1.0)


STRATEGY = LeastLoaded()
