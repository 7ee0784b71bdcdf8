"""The effects that `Placement` returns for its source legs."""

from types import SimpleNamespace

import pytest

from kvrelay.v1 import cluster_pb2 as pb
from kvrelay_sidecar.cluster.directory import READY, Directory
from kvrelay_sidecar.gateway.placement import SOURCE_GRACE_SECONDS, Assignment, Placement, StopLeg

FIRST = pb.PrefillLeg(transfer_id="t", prefill="p", lease_id="first")


def pairing(decode, leg):
    return pb.JoinResponse(pairing=pb.Pairing(decode=decode, prefill=leg))


@pytest.fixture
def control():
    return SimpleNamespace(joined=True, expects_successor=False)


@pytest.fixture
def placement(control):
    """A request that was paired at time 0."""
    own = pb.Peer(id="own", state=READY, models=[pb.Model(name="m")])
    view = SimpleNamespace(control=control, directory=Directory(own, float), shutting_down=False)
    placement = Placement(view, pb.PairRequest(request_id="r"))
    placement.ask([])
    assert placement.receive(0, pairing("d", FIRST)) == [FIRST, Assignment("d", "t")]
    return placement


@pytest.mark.parametrize("transfer_id, adoptable", [("t", False), ("another", True)])
def test_a_new_lease_replaces_the_leg(placement, transfer_id, adoptable):
    leg = pb.PrefillLeg(transfer_id=transfer_id, prefill="p", lease_id="second")
    placement.ask(["d"])
    effects = placement.receive(1, pairing("e", leg))
    assert effects == [StopLeg("first"), leg, Assignment("e", transfer_id)]
    assert placement.running(2).HasField("open") == adoptable


def test_a_transfer_that_has_ended_takes_no_more_orders(placement):
    ended = pb.TransferEnded(transfer_id="t")
    assert placement.receive(1, pb.JoinResponse(transfer_ended=ended)) == []
    ended.fail_request = True
    assert placement.receive(2, pb.JoinResponse(transfer_ended=ended)) == []
    retry = pb.PrefillLeg(transfer_id="t", lease_id="second")
    assert placement.receive(3, pb.JoinResponse(prefill_leg=retry)) == []
    assert not (placement.awaits_control or placement.running(4).transfer_id)
    assert placement.finish(answered=True)[0] == StopLeg("first", SOURCE_GRACE_SECONDS)


def test_a_leg_is_kept_only_while_a_successor_is_expected(placement, control):
    control.joined, control.expects_successor = False, True
    assert placement.control_lost() == []
    assert placement.running(3).open.age.seconds == 3
    control.expects_successor = False
    assert placement.control_lost() == [StopLeg("first")]
    running = placement.running(5)
    assert (running.transfer_id, running.HasField("open")) == ("t", False)


def test_a_request_that_waits_for_a_lost_control_plane_runs_alone(placement, control):
    placement.ask(["d"])
    control.joined, control.expects_successor = False, True
    alone = Assignment("own", local_reason="no_control_plane")
    assert placement.control_lost() == [StopLeg("first"), alone]
