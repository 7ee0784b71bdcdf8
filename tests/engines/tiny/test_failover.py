"""Two control planes on a three-member etcd, and real engines under load.

How soon disaggregation resumes is the `failover` benchmark's to say.
"""

import contextlib
import signal

import grpc
import pytest

from kvrelay.client import connect
from kvrelay.v1.admin_pb2 import Policy
from kvrelay.v1.types_pb2 import INSTANCE_STATE_DRAINED, INSTANCE_STATE_READY
from tests.engines.answers import ask, assert_equal, greedy, token_ids
from tests.engines.checks import assert_pulled
from tests.engines.elected import (
    TOKENS,
    assert_disaggregating,
    elected,
    under_load,
    wait_for_term_after,
)
from tests.engines.models import TINY_CHUNK
from tests.engines.processes import eventually, family, frozen
from tests.engines.traps import background, holding

pytestmark = pytest.mark.engine

REFUSED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.ABORTED)


@pytest.fixture(scope="module")
def running_planes(running_fleet, tmp_path_factory):
    # With this much patience, a slow machine cannot turn a handover into a recomputation.
    with running_fleet.policy(silence_timeout="10s"):
        with elected(running_fleet, tmp_path_factory.mktemp("etcd")) as planes:
            planes.settle()
            assert running_fleet.admin.policy().silence_timeout.seconds == 10
            yield planes
        running_fleet.wait_ready()


@pytest.fixture
def planes(running_planes, fleet):
    yield running_planes
    running_planes.settle()


def test_killing_the_leader_fails_no_request_and_forgets_no_decision(fleet, plain, planes):
    before = planes.settle()
    with fleet.drained("prefill-1"), fleet.policy(max_queued=77), under_load(fleet, plain) as load:
        planes.by_address[before.leader].signal(signal.SIGKILL)
        wait_for_term_after(fleet, before.term)
        assert_disaggregating(fleet, load)
        assert fleet.admin.status().leader != before.leader
        assert fleet.admin.policy().max_queued == 77
        assert fleet["prefill-1"].record.state == INSTANCE_STATE_DRAINED
        assert {transfer.prefill for transfer in fleet.admin.transfers()} == {"prefill-0"}


def test_a_frozen_leader_is_replaced_and_can_do_nothing_when_it_wakes(fleet, plain, planes):
    before = planes.settle()
    with connect(before.leader, timeout=120) as stale, under_load(fleet, plain) as load:
        stale.status()
        with frozen(family(planes.by_address[before.leader].popen.pid)):
            evicting = background(stale.evict, "decode-0")
            changing = background(stale.update_policy, Policy(max_queued=1), "max_queued")
            wait_for_term_after(fleet, before.term)
            assert_disaggregating(fleet, load)
        for order in (evicting, changing):
            assert order.exception().code() in REFUSED
        assert planes.settle().term > before.term
        assert_disaggregating(fleet, load)
    assert fleet["decode-0"].record.state == INSTANCE_STATE_READY
    stored = planes.etcd.ctl("get", "--prefix", "/kvrelay/")
    assert "evict" not in stored and "max_queued\n1\n" not in stored


def test_a_leader_that_runs_on_without_etcd_loses_its_sidecars_and_steps_down(fleet, plain, planes):
    """For a moment two control planes give orders. A mistaken one would fail a request."""
    leader, standby = planes.by_address.values()
    member = next(m for m in planes.etcd.members if m is not planes.etcd.raft_leader())
    usual, leader.args = leader.args, [*leader.args, "--store", f"etcd://{member.address}"]
    planes.close()
    leader.start()
    leader.args = usual
    fleet.wait_ready()
    before = planes.settle()
    with fleet.policy(on_failure="ON_FAILURE_FAIL"), under_load(fleet, plain) as load:
        member.signal(signal.SIGKILL)
        wait_for_term_after(fleet, before.term)
        assert_disaggregating(fleet, load)
        assert planes.is_standby(before.leader)
    assert "is over: a sidecar knows of term" in leader.log.read_text()
    standby.check_running()
    leader.close()


def test_a_pull_in_progress_is_carried_on_by_the_next_leader(fleet, plain, planes):
    before, body = planes.settle(), greedy(token_ids(4000, "handed over"))
    with holding(fleet, TINY_CHUNK) as hold:
        asking = background(ask, fleet["prefill-0"].http, body)
        held = hold.caught()
        planes.by_address[before.leader].signal(signal.SIGKILL)
        wait_for_term_after(fleet, before.term)
        assert hold.caught().id == held.id
    transfer = fleet.transfer(answer := asking.result())
    assert_equal(answer, ask(plain.http, body))
    assert_pulled(transfer, 4000)
    assert [attempt.choice for attempt in transfer.attempts] == ["chosen by an earlier leader"]
    assert transfer.bytes_pulled * TINY_CHUNK >= held.bytes_pulled * 4000


def test_losing_etcd_in_part_and_then_whole_fails_no_request(fleet, plain, planes):
    def cut_off():
        assert fleet.admin.status().store_problem

    def can_write():
        with contextlib.suppress(grpc.RpcError):
            return fleet.admin.update_policy(Policy(max_attempts=3), "max_attempts")
        raise AssertionError

    planes.settle()
    with under_load(fleet, plain) as load:
        planes.etcd.raft_leader().signal(signal.SIGKILL)
        eventually(can_write)
        fleet.wait_ready()
        assert_disaggregating(fleet, load)
        for member in planes.etcd.members:
            member.signal(signal.SIGKILL)
        eventually(cut_off)
        assert_disaggregating(fleet, load)

    # With no leader either, and none to be had, each request runs on one engine.
    planes.by_address[fleet.admin.status().leader].signal(signal.SIGKILL)
    body = greedy(token_ids(TOKENS, "no etcd"))
    for instance in fleet.instances.values():
        answer = ask(instance.http, body)
        assert_equal(answer, ask(plain.http, body))
        assert answer.headers["x-kvrelay-reason"] == "no_control_plane"
