"""An outbox's frames."""

import asyncio

import pytest

from kvrelay.v1.cluster_pb2 import JoinRequest
from kvrelay_core.frames import BATCH_BYTES, Outbox, unpack

AN_HOUR = 3600


class Wire:
    """Takes one frame at a time, as a stream does."""

    def __init__(self):
        self.outbox = Outbox(JoinRequest)
        self.outbox.batching = True
        self.frames = asyncio.Queue()

    async def write(self, frame):
        self.frames.put_nowait(frame)
        await self.frames.join()

    def post(self, *words, urgent=True):
        for word in words:
            self.outbox.post(JoinRequest(pair={"request_id": word}), urgent=urgent)

    async def read(self):
        frame = await asyncio.wait_for(self.frames.get(), 60)
        self.frames.task_done()
        return [message.pair.request_id for message in unpack(frame)]

    async def is_quiet(self):
        for _ in range(10):
            await asyncio.sleep(0)
        return self.frames.empty()


@pytest.fixture
async def wire():
    wire = Wire()
    writer = asyncio.create_task(wire.outbox.write_to(wire.write))
    yield wire
    writer.cancel()


async def test_what_is_posted_in_one_turn_or_during_a_write_shares_a_frame(wire):
    wire.post("a", "b")
    assert not await wire.is_quiet()
    wire.post("c")
    await asyncio.sleep(0)
    wire.post("d")
    assert [await wire.read(), await wire.read()] == [["a", "b"], ["c", "d"]]


async def test_a_reader_that_knows_no_batches_gets_none(wire):
    wire.outbox.batching = False
    wire.post("a", "b")
    for word in "ab":
        assert await wire.frames.get() == JoinRequest(pair={"request_id": word})
        wire.frames.task_done()


async def test_a_message_that_can_wait_goes_ahead_of_the_next_urgent_one(wire):
    wire.outbox.linger = AN_HOUR
    for _ in range(2):
        wire.post("a", "b", urgent=False)
        assert await wire.is_quiet()
        wire.post("c")
        wire.post("d", urgent=False)
        assert await wire.read() == ["a", "b", "c", "d"]
        assert await wire.is_quiet()


async def test_it_does_not_wait_for_ever(wire):
    wire.outbox.linger = 0.001
    for word in "ab":
        wire.post(word, urgent=False)
        assert await wire.read() == [word]


async def test_a_batch_is_bounded_and_a_larger_message_goes_alone(wire):
    third, huge = "x" * (BATCH_BYTES // 3), "x" * (BATCH_BYTES + 1)
    wire.post(third, third, third, huge, "a")
    assert [await wire.read() for _ in range(4)] == [[third, third], [third], [huge], ["a"]]
