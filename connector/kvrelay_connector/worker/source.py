"""The source's side of one read, which runs on its connection's thread."""

import time

from kvrelay.v1.kv_pb2 import Layer, Read, ReaderFrame, SourceFrame, Waiting
from kvrelay.v1.types_pb2 import FAILURE_REASON_LEASE_LAPSED
from kvrelay_connector.layout.ranges import CacheMap, LayerRanges
from kvrelay_connector.memory.host import Memory, OnWait, Segments, extend_checksum
from kvrelay_connector.state.errors import ReadError
from kvrelay_connector.state.exports import Reading
from kvrelay_connector.transport.connection import Connection, ProtocolError, encode
from kvrelay_connector.worker.publisher import Publisher
from kvrelay_core.timing import seconds

_MAX_WAIT_SECONDS = 60
_SILENCE_TIMEOUTS_PER_STEP = 15
"""By default, a step may take this many times the silence timeout before it counts as hung."""


class KvSource:
    """Tells the sink when each layer is computed, sends its bytes unless the sink reads them
    one-sidedly, and ends with a receipt if the lease still holds."""

    def __init__(self, cache: CacheMap, memory: Memory, publisher: Publisher) -> None:
        self._cache = cache
        self._memory = memory
        self._publisher = publisher

    def serve(self, connection: Connection, read: Read) -> None:
        def keep_alive() -> None:
            waiting = Waiting(layers_computed=self._publisher.layers_computed)
            connection.send(SourceFrame(waiting=waiting))

        timeout = min(max(seconds(read.silence_timeout), 0.1), _MAX_WAIT_SECONDS)
        reading = self._open(read, timeout, keep_alive)
        crc = 0
        unsent = {it.layer: (n, it) for n, it in enumerate(self._cache.locate(reading.selection))}
        while unsent:
            # A layer without a hook, such as a draft model's or an indexer's, is ready only when
            # its step ends. If the reader allows it, the layers behind it do not wait.
            candidates = unsent.keys() if read.any_order else [next(iter(unsent))]
            while (ready := self._publisher.wait_for_any(reading, candidates, timeout / 4)) is None:
                keep_alive()
            index, layer = unsent.pop(ready)
            frame = SourceFrame(layer=Layer(index=index, size=layer.size))
            if read.one_sided or not layer.size:
                connection.send(frame)
            elif segments := self._memory.in_place(layer):
                # These bytes can change only if the lease ends, and then the sink gets no receipt.
                connection.send_zero_copy(frame, segments)
            else:
                self._send_staged(connection, frame, layer, keep_alive)
            if read.checksum:
                crc = extend_checksum(crc, self._memory.read, layer, keep_alive)
        if (kind := connection.receive(ReaderFrame).WhichOneof("kind")) != "confirm":
            raise ProtocolError(f"expected confirm, not {kind}")
        asked = time.monotonic()
        while (receipt := self._publisher.confirm(reading, asked, timeout / 4)) is None:
            keep_alive()
        receipt.crc32 = crc
        connection.send(SourceFrame(receipt=receipt))

    def _open(self, read: Read, timeout: float, keep_alive: OnWait) -> Reading:
        """Wait for the read's grant. A chunk is announced before its step reaches this worker, so a
        read can arrive first. With asynchronous scheduling, it can be a whole step early."""
        deadline = time.monotonic() + min(timeout * _SILENCE_TIMEOUTS_PER_STEP, _MAX_WAIT_SECONDS)
        while (reading := self._publisher.open(read, timeout / 4)) is None:
            if time.monotonic() > deadline:
                raise ReadError(FAILURE_REASON_LEASE_LAPSED, "no lease covers that chunk")
            keep_alive()
        return reading

    def _send_staged(
        self, connection: Connection, frame: SourceFrame, layer: LayerRanges, keep_alive: OnWait
    ) -> None:
        # The frame leaves with the first bytes, since nothing may come between the two.
        header = [memoryview(encode(frame))]

        def send(segments: Segments) -> None:
            connection.send_bytes(header + segments)
            header.clear()

        self._memory.read(layer, send, keep_alive)
