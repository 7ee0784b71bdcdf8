"""A layer's bytes as lists of descriptors, each small enough to show that a link is moving."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvrelay.v1.kv_pb2 import Region
from kvrelay_connector.layout.ranges import LayerRanges, Ranges, pair
from kvrelay_connector.transport.connection import ProtocolError
from kvrelay_connector.transport.nixl.agent import Descriptors

# NIXL reports only whole reads, so a piece must arrive within the silence timeout. With the
# default of 4 s, this size needs 20 Mbit/s.
PIECE_BYTES = 8 << 20


class Piece(NamedTuple):
    """One NIXL read, of at most `PIECE_BYTES`."""

    remote: tuple[Region, Descriptors]
    local: tuple[Region, Descriptors]

    @classmethod
    def whole(cls, remote: Region, local: Region) -> "Piece":
        rows = np.array([(0, local.size, 0)], np.uint64)
        return cls(_placed(rows, remote, 0), _placed(rows, local, 0))


class Cutter:
    """Cuts the layers of one read into pieces. Layers of one format differ only in where they
    start, so they share the work."""

    def __init__(self, remote: Sequence[Region], local: Sequence[Region]) -> None:
        self._remote = remote
        self._local = local
        self._cuts: dict[tuple[Ranges, Ranges], list[tuple[Descriptors, Descriptors]]] = {}

    def pieces(self, source: LayerRanges, target: LayerRanges) -> list[Piece]:
        if source.size != target.size:
            raise ProtocolError(f"the peer's cache has {source.size} bytes for {target.size} here")
        key = source.ranges, target.ranges
        if key not in self._cuts:
            self._cuts[key] = [_sides(copies) for copies in _batches(pair(*key))]
        remote, local = self._remote[source.allocation], self._local[target.allocation]
        return [
            Piece(_placed(theirs, remote, source.offset), _placed(ours, local, target.offset))
            for theirs, ours in self._cuts[key]
        ]


_Copies = list[tuple[int, int, int]]


def _batches(copies: _Copies) -> Iterator[_Copies]:
    batch: _Copies = []
    room = PIECE_BYTES
    for source, target, length in copies:
        while length:
            taken = min(length, room)
            batch.append((source, target, taken))
            source, target, length = source + taken, target + taken, length - taken
            if not (room := room - taken):
                yield batch
                batch, room = [], PIECE_BYTES
    if batch:
        yield batch


def _sides(copies: _Copies) -> tuple[Descriptors, Descriptors]:
    remote = np.array([(source, length, 0) for source, _, length in copies], np.uint64)
    local = np.array([(target, length, 0) for _, target, length in copies], np.uint64)
    return remote, local


def _placed(rows: Descriptors, region: Region, offset: int) -> tuple[Region, Descriptors]:
    return region, rows + np.array((region.address + offset, 0, region.gpu), np.uint64)
