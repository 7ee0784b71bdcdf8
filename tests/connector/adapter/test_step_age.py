"""What a heartbeat says of an engine that is idle, that steps, and that waits for a hung worker."""

import pytest

from kvrelay.v1 import connector_pb2 as pb
from kvrelay_core.engine_config import Ticket
from kvrelay_core.timing import seconds
from tests.connector.families import BLOCK

pytestmark = [pytest.mark.slow, pytest.mark.every_release]


def age(engine):
    heartbeat = engine.link.heartbeat()
    return seconds(heartbeat.step_age) if heartbeat.HasField("step_age") else None


def run_until_asleep(engine):
    """Do what vLLM's loop does, which asks the scheduler for work before each step."""
    while not engine.idle:
        engine.step()
    engine.settle()


def test_the_age_counts_from_the_first_request_and_then_from_each_step(engine, clock):
    e = engine()
    clock.now += 100
    assert age(e) is None

    e.add("first", 3 * BLOCK, max_tokens=5)
    assert age(e) == 0
    clock.now += 2
    e.add("second", BLOCK)
    assert age(e) == 2

    e.schedule()  # No worker runs this step.
    assert not e.idle
    clock.now += 30
    e.add("third", BLOCK)
    assert age(e) == 30

    e.settle()
    e.schedule()
    assert age(e) == 0


@pytest.mark.parametrize("ending", ["finished", "aborted"])
def test_an_engine_is_idle_after_its_last_batch(engine, clock, ending):
    from vllm.v1.request import RequestStatus

    e = engine()
    e.add("only", 3 * BLOCK, max_tokens=5)
    e.step()
    if ending == "aborted":
        e.scheduler.finish_requests("only", RequestStatus.FINISHED_ABORTED)
    assert age(e) == 0
    run_until_asleep(e)
    clock.now += 100
    assert age(e) is None

    e.add("next", BLOCK)
    assert age(e) == 0


def test_a_lease_is_work_although_its_request_has_finished(engine, clock):
    p = engine()
    leg = p.add("leg", BLOCK, params=Ticket("prefill", "t", "l", "secret").to_params())
    for _ in range(4):
        p.step()
    assert leg.is_finished() and not p.idle
    clock.now += 3
    assert age(p) == 3

    p.link.command(pb.Command(release=pb.Release(lease_id="l")))
    run_until_asleep(p)
    assert age(p) is None


@pytest.mark.parametrize("pause", ["PAUSED_NEW", "PAUSED_ALL"])
def test_a_paused_engine_is_idle_although_requests_wait(engine, clock, pause):
    from vllm.v1.core.sched.interface import PauseState

    e = engine()
    e.scheduler.set_pause_state(PauseState[pause])
    e.add("waiting", BLOCK)
    run_until_asleep(e)
    clock.now += 100
    assert age(e) is None


def test_a_data_parallel_rank_that_only_keeps_its_peers_company_is_idle(engine, clock):
    """While another rank has work, this rank's loop goes on calling `EngineCore.step`."""
    from types import SimpleNamespace

    from vllm.v1.engine.core import EngineCore

    e = engine()
    request = e.add("only", BLOCK)
    while not request.is_finished():
        e.step()
    e.step()
    e.settle()
    assert age(e) == 0

    EngineCore.step(SimpleNamespace(scheduler=e.scheduler))
    clock.now += 100
    assert age(e) is None
