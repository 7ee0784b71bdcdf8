"""Contents for stores, and the way to put them there."""

from kvrelay.v1.types_pb2 import OVERLAP_CHUNK, ROLE_BOTH
from kvrelay_controlplane.fleet.instance import Decision, Hold
from kvrelay_controlplane.shell.store.base import Saved

IN_FORMAT_1 = Saved(
    decisions={"d0": Decision(Hold.DRAIN, ROLE_BOTH), "p0": Decision(Hold.EVICT)},
    policy={"overlap": OVERLAP_CHUNK, "stall_timeout": 7.5, "checksum": True, "max_queued": 3},
)
FROM_A_LATER_RELEASE = Saved(
    decisions={},
    policy={"max_queued": 3},
    unknown_policy={"colour": {"hue": [1, 0.5]}, "limit": None, "strategy": 99},
)
NOTHING = Saved({}, {})


def fill(store, saved):
    session = store.campaign("filler:1")
    session.load()
    session.save_policy(saved.whole_policy)
    for name, decision in saved.decisions.items():
        session.save_decision(name, decision)
    session.resign()
    return store
