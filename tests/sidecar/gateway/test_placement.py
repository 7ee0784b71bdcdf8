"""The effects that `Placement` returns for its source legs."""

from types import SimpleNamespace

import pytest

from kvrelay.v1 import cluster_pb2 as pb
from kvrelay_core.timing import Timings
from kvrelay_sidecar.cluster.directory import READY, Directory
from kvrelay_sidecar.gateway.budget import Budget, Suspected
from kvrelay_sidecar.gateway.placement import SOURCE_GRACE_SECONDS, Assignment, Placement, StopLeg

FIRST = pb.PrefillLeg(transfer_id="t", prefill="p", lease_id="first")


def pairing(decode, leg):
    return pb.JoinResponse(pairing=pb.Pairing(decode=decode, prefill=leg))


@pytest.fixture
def control():
    return SimpleNamespace(
        joined=True, expects_successor=False, settings=pb.Settings(), timings=Timings()
    )


@pytest.fixture
def placement(control):
    """A request that was paired at time 0."""
    own = pb.Peer(id="own", state=READY, models=[pb.Model(name="m")])
    view = SimpleNamespace(control=control, directory=Directory(own, float), shutting_down=False)
    placement = Placement(view, pb.PairRequest(request_id="r"), Budget(view))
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


SECOND = pb.PrefillLeg(transfer_id="t", prefill="q", lease_id="second")


def test_a_lost_source_is_stopped_and_reported(placement):
    assert placement.engine_lost(1, "bystander", "it died") == []
    finished = pb.PrefillFinished(transfer_id="t", lease_id="first", detail="it died")
    expected = [StopLeg("first"), pb.JoinRequest(prefill_finished=finished)]
    assert placement.engine_lost(1, "p", "it died") == expected
    assert placement.ask([])[0].pair.lost_engines == 1


@pytest.mark.parametrize("heard_at, counts", [(2, True), (100, False)])
def test_a_source_that_was_replaced_before_its_death_was_known(placement, heard_at, counts):
    placement.receive(1, pb.JoinResponse(prefill_leg=SECOND))
    assert placement.engine_lost(heard_at, "p", "it died") == []
    _, outcome = placement.engine_lost(heard_at, "q", "it died")
    assert type(outcome) is (Suspected if counts else pb.JoinRequest)


@pytest.mark.parametrize(
    "lost, lost_at, limit, waits",
    [("q", 2, 2, True), ("q", 100, 2, False), ("q", 2, 3, False), ("p", 2, 2, False)],
    ids=["it could be the last", "long ago", "with one to spare", "it was that source"],
)
def test_a_loss_soon_after_a_failed_attempt(placement, control, lost, lost_at, limit, waits):
    control.settings.max_lost_engines = limit
    placement.receive(1, pb.JoinResponse(prefill_leg=SECOND))
    assert placement.time_in_doubt(lost_at) == 0
    placement.engine_lost(lost_at, lost, "it died")
    rest = 1 + control.timings.silence_timeout - lost_at
    assert placement.time_in_doubt(lost_at) == (rest if waits else 0)


def test_a_source_that_dies_after_its_leg_does_not_count(placement):
    placement.source_finished(pb.PrefillFinished(lease_id="first", status=200), lost=False)
    assert placement.engine_lost(1, "p", "it died") == []
    assert placement.ask([])[0].pair.lost_engines == 0


LOAN = pb.PrefillLeg(transfer_id="loan", prefill="lender", lease_id="lent", cached_only=True)
MIDDLE = pb.PrefillLeg(transfer_id="u", prefill="p", lease_id="middle", load_transfer_id="loan")


def chain(decode):
    return pb.JoinResponse(pairing=pb.Pairing(decode=decode, earlier_legs=[LOAN], prefill=MIDDLE))


@pytest.fixture
def chained(placement):
    placement.ask(["d"])
    assert placement.receive(1, chain("e")) == [
        StopLeg("first"),
        LOAN,
        MIDDLE,
        Assignment("e", "u"),
    ]
    return placement


def test_a_chain_keeps_its_sources_when_its_last_leg_is_replaced(chained):
    chained.ask(["d", "e"])
    assert chained.receive(2, chain("f")) == [Assignment("f", "u")]
    assert chained.finish(answered=False)[:2] == [StopLeg("lent"), StopLeg("middle")]


def test_a_loan_that_ends_stops_only_its_lender(chained):
    ended = pb.TransferEnded(transfer_id="loan", stop_prefill=True)
    assert chained.receive(2, pb.JoinResponse(transfer_ended=ended)) == [StopLeg("lent")]
    running = chained.running(3)
    assert chained.awaits_control and (running.transfer_id, running.earlier_transfers) == ("u", {})


def test_a_lost_lender_is_not_held_against_the_request(chained):
    stop, report = chained.engine_lost(2, "lender", "it died")
    assert (stop, report.prefill_finished.lease_id) == (StopLeg("lent"), "lent")
    assert chained.ask([])[0].pair.lost_engines == 0


def test_a_new_leader_is_offered_a_chains_last_transfer_and_told_of_its_loan(chained, control):
    control.joined, control.expects_successor = False, True
    assert chained.control_lost() == [StopLeg("lent")]
    running = chained.running(2)
    assert (running.open.lease_id, running.earlier_transfers) == ("middle", {"loan": "lender"})
    chained.receive(3, pb.JoinResponse(transfer_ended=pb.TransferEnded(transfer_id="u")))
    assert not chained.awaits_control
