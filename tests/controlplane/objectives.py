"""A `Scenario` under objectives, whose engines compute 1,000 tokens a second in full steps."""

from kvrelay.v1.cluster_pb2 import RequestFinished
from kvrelay.v1.connector_pb2 import Progress
from kvrelay.v1.types_pb2 import FEATURE_LOANS, FEATURE_PACING, FEATURE_TAILS, StepTimes
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario

TIMES = StepTimes(fixed=0.02, per_stream=0.002, per_token=0.00096, margin=1, step_margin=1)
TIGHT, LOOSE = 0.03, 1.0
"""Token gaps. The first has room for five streams, or for one and eight prompt tokens."""
ENGINE = {"blocks": 9000, "slots": 16, "step_tokens": 500}
ENGINE |= {"features": [FEATURE_LOANS, FEATURE_PACING, FEATURE_TAILS]}


class Paced(Scenario):
    """Its gateway is g."""

    def __init__(self, *names, first_token=10, gap=TIGHT, **policy):
        self.asked = []
        policy |= {"first_token_objective": first_token, "token_gap_objective": gap}
        super().__init__("g", *names, **policy)

    def join(self, name, *state, **fields):
        return super().join(name, *state, **ENGINE | fields) + self.say(name, TIMES)

    def ask(self, tokens=1000, **fields):
        """The plan, as its instances, or None if the request is refused."""
        self.asked.append(name := f"r{len(self.asked)}")
        self.say("g", m.ask(name, tokens, prefix=m.prefix(len(self.asked), tokens), **fields))
        pairings = self.sent("pairing", "g")
        if not (pairings and pairings[-1].request_id == name):
            return None
        return " ".join(filter(None, (pairings[-1].prefill.prefill, pairings[-1].decode)))

    @property
    def pairing(self):
        return self.sent("pairing", "g")[-1]

    def stream(self, instance, count=1):
        """Give the instance some streams, and return the id of the last."""
        others = [name for name in self.beating if name != instance]
        for _ in range(count):
            assert self.ask(m.BLOCK, avoid=others, committed=True) == instance
            self.progress(instance, 0)
        return self.asked[-1]

    def progress(self, instance, tokens_left, request_id=None):
        self.say(instance, Progress(tokens_left={request_id or self.asked[-1]: tokens_left}))

    def finish(self, request_id=None, answered=True, **measured):
        name = request_id or self.asked[-1]
        self.say("g", RequestFinished(request_id=name, answered=answered, **measured))

    def outcomes(self):
        (it,) = self.cluster.view.attainments()
        return it.met, it.late_first_token, it.wide_token_gap, it.refused
