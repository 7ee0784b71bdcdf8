"""How long the directory keeps an instance that the control plane does not list."""

from kvrelay.v1 import cluster_pb2 as pb
from kvrelay_sidecar.cluster.directory import READY, Directory


def test_instances_that_do_not_rejoin_are_forgotten_once_no_leg_needs_them():
    own, idle, busy = (pb.Peer(id=name, state=READY) for name in ("own", "idle", "busy"))
    directory = Directory(own, float)
    directory.apply(0, pb.Directory(complete=True, peers=[own, idle, busy]), rejoin_seconds=4)
    directory.watch("busy", print)
    directory.control_lost()
    directory.apply(1, pb.Directory(complete=True, peers=[own]), rejoin_seconds=4)

    directory.expire(4)
    assert directory.awaits_rejoins and directory.peers() == [own, idle, busy]
    directory.expire(5)
    assert not directory.awaits_rejoins and directory.peers() == [own, busy]
    directory.unwatch("busy", print)
    assert directory.peers() == [own]
