"""How a transport reaches a worker's KV cache, wherever that lives."""

import zlib
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from kvrelay_connector.layout.ranges import LayerRanges

Segments = list[memoryview]
Visitor = Callable[[Segments], None]
"""Reads or fills the next bytes of a layer. It may be called several times for one layer."""

OnWait = Callable[[], None]
"""Called every `ON_WAIT_SECONDS` during a wait. It can show that a read is alive, or end the wait
by raising."""
ON_WAIT_SECONDS = 0.05

_ReadLayer = Callable[[LayerRanges, Visitor, OnWait], None]


class Memory(Protocol):
    """A worker's KV cache as bytes. `HostMemory` and `StagedMemory` implement it."""

    @property
    def allocations(self) -> Sequence[torch.Tensor]: ...

    def close(self) -> None: ...

    # For the engine's thread.

    def after_engine(self, callback: Callable[[], None]) -> None:
        """Call back, in order, once all that the engine has started so far is in memory."""

    def note_reserved(self) -> None:
        """Blocks have just been set aside for a load."""

    # For a transport's threads.

    def wait_until_writable(self) -> None:
        """Wait until the engine has finished its last use of the reserved blocks. A thread calls
        this before it writes to them, by whatever means."""

    def in_place(self, layer: LayerRanges) -> Segments | None:
        """The layer's own bytes, if the host can address them."""

    def read(self, layer: LayerRanges, consume: Visitor, on_wait: OnWait) -> None:
        """Show the layer's bytes to `consume`, in order. They are valid until it returns."""

    def write(self, layer: LayerRanges, fill: Visitor, on_wait: OnWait) -> None:
        """Have `fill` supply the layer's bytes. However this ends, no write is left pending."""

    def read_back(self, layer: LayerRanges, consume: Visitor, on_wait: OnWait) -> None:
        """The same as `read`, for a sink's checksum. It never waits behind this worker's sends."""


class HostMemory:
    """A KV cache in host memory. Sockets use it in place, and there is nothing to wait for, since a
    CPU kernel has finished when its call returns."""

    def __init__(self, allocations: Sequence[torch.Tensor]) -> None:
        self.allocations = allocations
        self._views = [allocation.numpy().data for allocation in allocations]

    def close(self) -> None:
        pass

    def after_engine(self, callback: Callable[[], None]) -> None:
        callback()

    def note_reserved(self) -> None:
        pass

    def wait_until_writable(self) -> None:
        pass

    def in_place(self, layer: LayerRanges) -> Segments:
        return layer.views(self._views)

    def read(self, layer: LayerRanges, consume: Visitor, on_wait: OnWait) -> None:
        consume(self.in_place(layer))

    def write(self, layer: LayerRanges, fill: Visitor, on_wait: OnWait) -> None:
        fill(self.in_place(layer))

    read_back = read


def extend_checksum(crc: int, read: _ReadLayer, layer: LayerRanges, on_wait: OnWait) -> int:
    """Add a layer to a CRC-32. Both ends read the layer from the KV cache itself, so the checksum
    also covers the copies to and from a device."""

    def extend(segments: Segments) -> None:
        nonlocal crc
        for segment in segments:
            crc = zlib.crc32(segment, crc)

    read(layer, extend, on_wait)
    return crc
