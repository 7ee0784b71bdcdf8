"""A KV cache on an accelerator, which sockets reach through a few pinned buffers.

A layer travels in pieces. One kernel gathers a piece's scattered rows and one copy takes it to
the host, while the piece before it is on the socket. Receiving is the mirror image.
"""

import functools
import logging
import math
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from kvrelay_connector.layout import LayerRanges, Ranges
from kvrelay_connector.transport.device import Device, Event, Stream
from kvrelay_connector.transport.memory import Patience, Segments

logger = logging.getLogger("vllm.kvrelay")

PIECE_BYTES = 2 << 20
LANES = 8
"""How many layers can be on their way out at once, and as many on their way in."""
_PATIENCE_SECONDS = 0.05


class StagedMemory:
    def __init__(
        self,
        allocations: Sequence[torch.Tensor],
        device: Device,
        piece_bytes: int = PIECE_BYTES,
        lanes: int = LANES,
    ) -> None:
        self.allocations = allocations
        self._device = device
        self._piece_bytes = piece_bytes
        # Apart, or two instances that send to each other could wait for each other's lanes.
        self._outbound, self._inbound = (
            _Lanes([self._new_lane() for _ in range(lanes)]) for _ in range(2)
        )
        self._last_use = device.mark()
        self._watched = queue.SimpleQueue[tuple[Event, Callable[[], None]] | None]()
        threading.Thread(target=self._watch, name="kvrelay-events", daemon=True).start()

    def close(self) -> None:
        self._watched.put(None)

    def after_engine(self, callback: Callable[[], None]) -> None:
        self._watched.put((self._device.mark(), callback))

    def note_reserved(self) -> None:
        # A step that is still running may write to these blocks for their last owner.
        self._last_use = self._device.mark()

    def wait_until_writable(self) -> None:
        self._last_use.wait()

    def in_place(self, layer: LayerRanges) -> None:
        return None

    def read(
        self, layer: LayerRanges, consume: Callable[[Segments], None], patience: Patience
    ) -> None:
        with self._outbound.take(patience) as lane:
            _download(lane, self._pieces(layer), consume)

    def read_back(
        self, layer: LayerRanges, consume: Callable[[Segments], None], patience: Patience
    ) -> None:
        with self._inbound.take(patience) as lane:
            _download(lane, self._pieces(layer), consume)

    def write(
        self, layer: LayerRanges, fill: Callable[[Segments], None], patience: Patience
    ) -> None:
        pieces = self._pieces(layer)
        with self._inbound.take(patience) as lane:
            for number, piece in enumerate(pieces):
                buffer = lane[number % 2]
                fill([buffer.view(piece)])
                buffer.upload(piece)

    def _new_lane(self) -> "_Lane":
        stream, size = self._device.side_stream(), self._piece_bytes
        return [
            _Buffer(stream, self._device.pinned(size), self.allocations[0].new_empty(size))
            for _ in range(2)
        ]

    def _pieces(self, layer: LayerRanges) -> list["_Piece"]:
        if not layer.size:
            return []
        width, indices = _rows(layer.ranges, self._piece_bytes)
        data = self.allocations[layer.allocation][layer.offset :]
        table = data[: len(data) // width * width].view(-1, width)
        return [_Piece(table, rows) for rows in indices.split(self._piece_bytes // width)]

    def _watch(self) -> None:
        while watched := self._watched.get():
            event, callback = watched
            try:
                event.wait()
                callback()
            except Exception:
                logger.exception("kvrelay could not publish a layer")


@functools.lru_cache(maxsize=64)
def _rows(ranges: Ranges, piece_bytes: int) -> tuple[int, torch.Tensor]:
    """The ranges as rows of the widest table that fits them. Layers of one format share this."""
    width = math.gcd(piece_bytes, ranges.length, *ranges.starts)
    firsts = torch.tensor(ranges.starts, dtype=torch.int64, device="cpu") // width
    within = torch.arange(ranges.length // width, device="cpu")
    return width, (firsts[:, None] + within).flatten()


@dataclass(frozen=True, slots=True)
class _Piece:
    table: torch.Tensor
    rows: torch.Tensor

    @property
    def size(self) -> int:
        return len(self.rows) * self.table.shape[1]

    def rows_on_device(self) -> torch.Tensor:
        return self.rows.to(self.table.device, non_blocking=True)


class _Buffer:
    """Pinned bytes and their twin on the device. The host sees them only between copies."""

    def __init__(self, stream: Stream, pinned: torch.Tensor, twin: torch.Tensor) -> None:
        self._stream = stream
        self._pinned = pinned
        self._twin = twin
        self._bytes = pinned.numpy().data
        self._copy: Event | None = None

    def view(self, piece: _Piece) -> memoryview:
        self.settle()
        return self._bytes[: piece.size]

    def settle(self) -> None:
        if self._copy:
            self._copy.wait()
            self._copy = None

    def download(self, piece: _Piece) -> None:
        def work(pinned: torch.Tensor, twin: torch.Tensor) -> None:
            torch.index_select(piece.table, 0, piece.rows_on_device(), out=twin)
            pinned.copy_(twin, non_blocking=True)

        self._submit(piece, work)

    def upload(self, piece: _Piece) -> None:
        def work(pinned: torch.Tensor, twin: torch.Tensor) -> None:
            twin.copy_(pinned, non_blocking=True)
            piece.table.index_copy_(0, piece.rows_on_device(), twin)

        self._submit(piece, work)

    def _submit(self, piece: _Piece, work: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
        # vLLM may have made the cache in inference mode, which is per thread.
        @torch.inference_mode()
        def run() -> None:
            shape = len(piece.rows), -1
            work(self._pinned[: piece.size].view(shape), self._twin[: piece.size].view(shape))

        self._copy = self._stream.submit(run)


_Lane = list[_Buffer]
"""Two buffers on one stream: one is on the socket while the other is being copied."""


def _download(lane: _Lane, pieces: list[_Piece], consume: Callable[[Segments], None]) -> None:
    for buffer, piece in zip(lane, pieces, strict=False):
        buffer.download(piece)
    for number, piece in enumerate(pieces):
        buffer = lane[number % 2]
        consume([buffer.view(piece)])
        if number + 2 < len(pieces):
            buffer.download(pieces[number + 2])


class _Lanes:
    def __init__(self, lanes: Sequence[_Lane]) -> None:
        self._free = list(lanes)
        self._vacancies = threading.Semaphore(len(lanes))

    @contextmanager
    def take(self, patience: Patience) -> Iterator[_Lane]:
        while not self._vacancies.acquire(timeout=_PATIENCE_SECONDS):
            patience()
        lane = self._free.pop()
        try:
            yield lane
        finally:
            try:
                for buffer in lane:
                    buffer.settle()
            finally:
                self._free.append(lane)
                self._vacancies.release()
