"""The frames that a sink exchanges with a source during one read, however the bytes travel."""

import time
from collections.abc import Sequence

from kvrelay.v1.kv_pb2 import Confirm, Read, ReaderFrame, SourceFrame
from kvrelay.v1.types_pb2 import FAILURE_REASON_CHECKSUM_MISMATCH
from kvrelay_connector.layout.ranges import LayerRanges
from kvrelay_connector.memory.host import Memory, extend_checksum
from kvrelay_connector.state.errors import ReadError
from kvrelay_connector.state.fetch import Delivery, Fetch
from kvrelay_connector.transport.connection import Connection, ProtocolError


class Conversation:
    """One read, which a transport drives in this order:

    1. `ask` sends the request.
    2. `await_layer` or `await_layers` returns each of `layers` once the source says it is ready.
    3. The transport moves the layer's bytes, and calls `layer_arrived`, in that same order.

    `KvReader` then calls `confirm`, which gets the receipt and compares the checksums.
    """

    def __init__(
        self, connection: Connection, fetch: Fetch, memory: Memory, layers: Sequence[LayerRanges]
    ) -> None:
        self.fetch = fetch
        self.layers = layers
        self._ready: list[int] = []
        self._awaited = set(range(len(layers)))
        self.connection = connection
        self._memory = memory
        self._layers_computed: int | None = None
        self._first_byte: float | None = None
        self._arrived: dict[int, float] = {}
        self._crc = 0

    def ask(self, *, one_sided: bool) -> None:
        frame = ReaderFrame(read=Read(one_sided=one_sided, any_order=True))
        frame.read.MergeFrom(self.fetch.read)
        self.connection.send(frame)

    @property
    def all_ready(self) -> bool:
        return not self._awaited

    def await_layer(self) -> int:
        """Wait until one more layer is ready, and return its index in `layers`."""
        while not self._receive_layer():
            pass
        return self._ready[-1]

    def await_layers(self) -> list[int]:
        """Wait for one more layer, and take any others that are ready by then. Only for a
        one-sided read, where no bytes lie between the `Layer` frames."""
        known = len(self._ready)
        self.await_layer()
        while self._awaited and self.connection.is_readable():
            self._receive_layer()
        return self._ready[known:]

    def layer_arrived(self) -> None:
        """Note that the oldest ready layer that was still on its way is now in memory."""
        index = self._ready[len(self._arrived)]
        self._arrived[index], layer = time.monotonic(), self.layers[index]
        self.fetch.note_layer(layer.layer)
        if self.fetch.read.checksum:
            self._crc = extend_checksum(self._crc, self._memory.read_back, layer, self.fetch.check)

    def confirm(self) -> Delivery:
        confirmed = time.monotonic()
        self.connection.send(ReaderFrame(confirm=Confirm()))
        while (frame := self._receive("receipt")) is None:
            pass
        if (crc := frame.receipt.crc32) != self._crc:
            detail = f"{self.fetch.address} sent CRC {crc:08x}, and {self._crc:08x} arrived"
            raise ReadError(FAILURE_REASON_CHECKSUM_MISMATCH, detail)
        size = sum(layer.size for layer in self.layers)
        first_byte = self._first_byte or confirmed
        arrived = [self._arrived[index] for index in range(len(self.layers))]
        return Delivery(size, first_byte, arrived, confirmed, frame.receipt)

    def _receive_layer(self) -> bool:
        if (frame := self._receive("layer")) is None:
            return False
        index, size = frame.layer.index, frame.layer.size
        if index not in self._awaited:
            raise ProtocolError(f"layer {index} has been sent already, or was not asked for")
        if size != (expected := self.layers[index].size):
            raise ProtocolError(f"expected {expected} bytes of layer {index}, not {size}")
        self._first_byte = self._first_byte or time.monotonic()
        self._awaited.remove(index)
        self._ready.append(index)
        return True

    def _receive(self, kind: str) -> SourceFrame | None:
        """The next frame, or None if it only says to keep waiting."""
        frame = self.connection.receive(SourceFrame)
        if not frame.HasField("waiting"):
            return checked(frame, kind, self.fetch.address)
        if self._layers_computed not in (None, frame.waiting.layers_computed):
            self.fetch.note_progress()
        self._layers_computed = frame.waiting.layers_computed
        return None


def checked(frame: SourceFrame, kind: str, address: str) -> SourceFrame:
    """Return the frame if it is of the expected `kind`, and otherwise raise."""
    if frame.HasField("failure"):
        raise ReadError(frame.failure.reason, f"{address}: {frame.failure.detail}")
    if frame.WhichOneof("kind") != kind:
        raise ProtocolError(f"expected {kind}, not {frame.WhichOneof('kind')}")
    return frame
