"""One read between two simulated engines, in the steps of the real transport.

As on a real socket, bytes leave the source's memory some time after it has checked the lease,
land some time after that, and may land though the read has been cancelled.
"""

from kvrelay.v1.types_pb2 import FAILURE_REASON_LINK_FAILED
from kvrelay_connector.state.errors import ReadError
from kvrelay_connector.state.fetch import Delivery
from tests.simulation.loop import require

_POLL = 0.1


def read(world, reader, fetch):
    job = reader.loader_of(fetch.transfer_id)
    try:
        delivery = yield from _read(world, reader, job, fetch)
    except ReadError as error:
        world.loop.note("read of", fetch.transfer_id, "failed:", error)
        reader.pulls.failed(fetch, error.failure)
    else:
        job.delivered = fetch.read.chunk.end_token
        reader.pulls.delivered(fetch, delivery)
    if reader.alive:
        reader.start_fetches()


def _read(world, reader, job, fetch):
    loop, source = world.loop, world.sidecars[fetch.address].engine
    began, arrived = reader.host.now, []

    def check():
        cut = world.chaos and loop.chance(0.01)
        if cut or not (source and source.alive and reader.alive):
            raise ReadError(FAILURE_REASON_LINK_FAILED, "cut")

    def wait(condition):
        for _ in range(int(60 / _POLL)):
            check()
            if source.host.frozen_until <= loop.now and (value := condition()):
                return value
            if fetch.cancelled:
                break
            yield _POLL
        raise ReadError(FAILURE_REASON_LINK_FAILED, "cancelled or silent")

    def lag():
        stuck = world.chaos and loop.chance(0.05)
        return loop.random.uniform(2, 10) if stuck else loop.random.uniform(0, 0.05)

    reading = yield from wait(lambda: source.exports.open(fetch.read))
    # A block is one byte here, so its offset is its id.
    theirs = source.cache.locate(reading.selection)[0].ranges.starts
    ours = reader.cache.locate(fetch.target)[0].ranges.starts
    for layer in range(world.layers):
        yield from wait(lambda layer=layer: reading.first_ready([layer]) == layer)
        yield lag()
        tags = [source.memory.get((block, layer)) for block in theirs]
        yield lag()
        check()
        require(job.loading, "2: a read wrote to blocks that had been given back")
        reader.memory.update({(b, layer): t for b, t in zip(ours, tags, strict=True)})
        arrived.append(reader.host.now)
        fetch.note_progress()
    receipt = yield from wait(lambda: reading.confirm(source.host.now))
    return Delivery(len(ours), began, arrived, reader.host.now, receipt)
