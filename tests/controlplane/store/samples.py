"""What the samples of each store's first format hold."""

from kvrelay.v1.types_pb2 import OVERLAP_CHUNK, ROLE_BOTH
from kvrelay_controlplane.fleet.instance import Decision, Hold
from kvrelay_controlplane.shell.store.base import Saved

IN_FORMAT_1 = Saved(
    decisions={"d0": Decision(Hold.DRAIN, ROLE_BOTH), "p0": Decision(Hold.EVICT)},
    policy={"overlap": OVERLAP_CHUNK, "stall_timeout": 7.5, "checksum": True, "max_queued": 3},
)
NOTHING = Saved({}, {})


def fill(store, saved):
    tenure = store.campaign("filler:1")
    tenure.load()
    tenure.save_policy(saved.policy)
    for name, decision in saved.decisions.items():
        tenure.save_decision(name, decision)
    tenure.resign()
    return store
