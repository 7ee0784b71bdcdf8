"""One account of a chunk that came from several ranks."""

import math
from collections.abc import Mapping

from kvrelay.v1.connector_pb2 import ChunkArrived
from kvrelay.v1.types_pb2 import ChunkTimeline
from kvrelay_connector.layout import CacheMap
from kvrelay_connector.transport.base import Delivery, Fetch


def merge_deliveries(
    deliveries: Mapping[Fetch, Delivery], cache: CacheMap, origin: float, last: bool
) -> ChunkArrived:
    """A layer is computed, or pulled, once that holds for every rank that has a part of it."""
    computed, pulled = [-math.inf] * len(cache), [-math.inf] * len(cache)
    timelines = []
    for fetch, delivery in deliveries.items():
        timeline = delivery.timeline(fetch.read.chunk, origin)
        timelines.append(timeline)
        travelled = cache.layers_of(fetch.target)
        for layer, time in zip(sorted(travelled), timeline.layer_computed_ms, strict=False):
            computed[layer] = max(computed[layer], time)
        for layer, time in zip(travelled, timeline.layer_pulled_ms, strict=False):
            pulled[layer] = max(pulled[layer], time)

    arrived = ChunkArrived(
        transfer_id=fetch.transfer_id,
        attempt=fetch.attempt,
        bytes_pulled=sum(delivery.size for delivery in deliveries.values()),
        timeline=ChunkTimeline(
            start_token=fetch.read.chunk.start_token,
            end_token=fetch.read.chunk.end_token,
            compute_start_ms=min(timeline.compute_start_ms for timeline in timelines),
            layer_computed_ms=filter(math.isfinite, computed),
            pull_start_ms=min(timeline.pull_start_ms for timeline in timelines),
            layer_pulled_ms=filter(math.isfinite, pulled),
        ),
    )
    if last:
        confirmed = max(delivery.confirmed for delivery in deliveries.values())
        arrived.exposed_ms = min(
            (confirmed - delivery.confirmed) * 1000
            + min(delivery.receipt.layer_computed_ago_ms, default=0)
            for delivery in deliveries.values()
        )
    return arrived
