"""Merges the deliveries of one chunk, from several source ranks, into one `ChunkArrived`."""

import math
from collections.abc import Mapping

from kvrelay.v1.connector_pb2 import ChunkArrived
from kvrelay.v1.types_pb2 import ChunkTimeline
from kvrelay_connector.layout.ranges import CacheMap
from kvrelay_connector.state.fetch import Delivery, Fetch


def merge_deliveries(
    deliveries: Mapping[Fetch, Delivery], cache: CacheMap, origin: float, last: bool
) -> ChunkArrived:
    """`origin` is the start of the load, and `last` says whether the chunk ends the transfer."""
    fetch = next(iter(deliveries))
    parts = [
        (cache.layers_of(fetch.target), delivery.timeline(fetch.read.chunk, origin))
        for fetch, delivery in deliveries.items()
    ]
    arrived = ChunkArrived(
        transfer_id=fetch.transfer_id,
        attempt=fetch.attempt,
        bytes_pulled=sum(delivery.size for delivery in deliveries.values()),
        timeline=_merge_timelines(parts, len(cache)),
    )
    if last:
        confirmed = max(delivery.confirmed for delivery in deliveries.values())
        arrived.exposed_ms = min(
            (confirmed - delivery.confirmed) * 1000
            + min(delivery.receipt.layer_computed_ago_ms[:], default=0)
            for delivery in deliveries.values()
        )
    return arrived


def _merge_timelines(parts: list[tuple[list[int], ChunkTimeline]], layers: int) -> ChunkTimeline:
    """A layer is computed, or pulled, once that holds for every rank that has a part of it.

    Each rank's timeline comes with its layers, in the order in which they were pulled.
    """
    travelled, first = parts[0]
    if len(parts) == 1 and travelled == sorted(travelled):
        return first
    computed, pulled = [-math.inf] * layers, [-math.inf] * layers
    for travelled, timeline in parts:
        for layer, time in zip(sorted(travelled), timeline.layer_computed_ms, strict=False):
            computed[layer] = max(computed[layer], time)
        for layer, time in zip(travelled, timeline.layer_pulled_ms, strict=False):
            pulled[layer] = max(pulled[layer], time)
    return ChunkTimeline(
        start_token=first.start_token,
        end_token=first.end_token,
        compute_start_ms=min(timeline.compute_start_ms for _, timeline in parts),
        layer_computed_ms=filter(math.isfinite, computed),
        pull_start_ms=min(timeline.pull_start_ms for _, timeline in parts),
        layer_pulled_ms=filter(math.isfinite, pulled),
    )
