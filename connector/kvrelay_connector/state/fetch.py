"""A read as `Pulls` hands it to a transport, and as the transport hands it back.

A read has three parts: hear that a layer is computed, move it, and after the last layer ask whether
the lease still holds. TCP does all three on one connection. A one-sided transport keeps that
connection for the first and the last, and moves the bytes by itself.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from kvrelay.v1.kv_pb2 import Read, Receipt
from kvrelay.v1.types_pb2 import Chunk, ChunkTimeline
from kvrelay_connector.layout.ranges import Selection


@dataclass(slots=True, eq=False)
class Fetch:
    """One read of one chunk from one source rank into `target`. While a transport's thread runs it,
    other threads may poll its progress and cancel it."""

    transfer_id: str
    attempt: int
    address: str
    read: Read
    target: Selection
    transport: str = "tcp"
    cancelled: bool = False
    layers_arrived: set[int] = field(default_factory=set)
    """By their index in the worker's cache. They are in memory, but may yet get no receipt."""
    on_layer: Callable[[], None] = lambda: None
    """Called on the transport's thread as each of those arrives."""
    _progressed: bool = False
    _interrupts: list[Callable[[], None]] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def note_progress(self) -> None:
        self._progressed = True

    def note_layer(self, layer: int) -> None:
        self.layers_arrived.add(layer)
        self.on_layer()

    def take_progress(self) -> bool:
        progressed, self._progressed = self._progressed, False
        return progressed

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            for interrupt in self._interrupts:
                interrupt()

    def check(self) -> None:
        """Raise if the fetch has been cancelled."""
        if self.cancelled:
            raise ConnectionAbortedError("the read was cancelled")

    @contextmanager
    def interruptible(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Within this, cancelling calls `interrupt`, which must make the blocked I/O fail."""
        with self._lock:
            self.check()
            self._interrupts.append(interrupt)
        try:
            yield
        finally:
            with self._lock:
                self._interrupts.remove(interrupt)


@dataclass(frozen=True, slots=True)
class Delivery:
    """A read that has a receipt. Times are seconds on the sink's monotonic clock."""

    size: int
    first_byte: float
    layer_arrived: list[float]
    confirmed: float
    receipt: Receipt

    def timeline(self, chunk: Chunk, origin: float) -> ChunkTimeline:
        """Both ends' times, in milliseconds since `origin`. The receipt counts back from the
        confirmation, which aligns the two clocks to within the time that it took to travel."""

        def ms(time: float) -> float:
            return (time - origin) * 1000

        confirmed = ms(self.confirmed)
        return ChunkTimeline(
            start_token=chunk.start_token,
            end_token=chunk.end_token,
            compute_start_ms=confirmed - self.receipt.compute_start_ago_ms,
            layer_computed_ms=[confirmed - ago for ago in self.receipt.layer_computed_ago_ms],
            pull_start_ms=ms(self.first_byte),
            layer_pulled_ms=map(ms, self.layer_arrived),
        )
