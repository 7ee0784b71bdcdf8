"""`Interrupter`, beside the other ways in which a task can be cancelled."""

import asyncio

import pytest

from kvrelay_sidecar.gateway.watchdog import Interrupter


async def wait_inside(outer, inner):
    async with outer, inner:
        await asyncio.Event().wait()


@pytest.fixture
async def waiting():
    outer, inner = Interrupter(), Interrupter()
    task = asyncio.create_task(wait_inside(outer, inner))
    await asyncio.sleep(0)
    return task, outer, inner


async def test_the_latest_interruption_is_raised(waiting):
    task, _, inner = waiting
    inner.interrupt(KeyError())
    inner.interrupt(KeyError(), None)
    await asyncio.sleep(0.01)
    inner.interrupt(KeyError(), 60)
    inner.interrupt(ValueError())
    with pytest.raises(ValueError):
        await task
    inner.interrupt(KeyError())


async def test_of_two_at_once_the_outer_one_is_raised(waiting):
    task, outer, inner = waiting
    inner.interrupt(KeyError())
    outer.interrupt(ValueError())
    with pytest.raises(ValueError):
        await task


async def test_somebody_elses_cancellation_stands(waiting):
    task, _, inner = waiting
    inner.interrupt(KeyError())
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_timeout_from_inside_is_not_taken_for_an_interruption():
    with pytest.raises(TimeoutError):
        async with Interrupter(), asyncio.timeout(0):
            await asyncio.Event().wait()
