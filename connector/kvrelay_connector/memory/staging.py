"""A KV cache on an accelerator, which sockets reach through a few page-locked host buffers.

A layer travels in pieces. One kernel gathers a piece's scattered rows and one copy takes it to
the host, while the piece before it is on the socket. Receiving is the mirror image.

Every call into torch or a socket gives up the GIL, and a busy engine thread keeps it for up to
5 ms before giving it back. So speed depends on the calls per byte: pieces are large, and the
tensor views that they need are made once for all layers of a read.
"""

import functools
import itertools
import logging
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from kvrelay_connector.layout.ranges import LayerRanges, Ranges
from kvrelay_connector.memory.device import Device, Event, Stream
from kvrelay_connector.memory.host import ON_WAIT_SECONDS, OnWait, Visitor
from kvrelay_connector.memory.rows import as_table, row_indices, widest_row

logger = logging.getLogger("vllm.kvrelay")

PIECE_BYTES = 16 << 20
LANES = 4
"""How many layers can be on their way out at once, and as many on their way in."""
_REMEMBERED_TABLES = 1024


class StagedMemory:
    """Implements `Memory` with a fixed number of lanes, each of which moves one layer at a time."""

    def __init__(
        self,
        allocations: Sequence[torch.Tensor],
        device: Device,
        piece_bytes: int = PIECE_BYTES,
        lanes: int = LANES,
    ) -> None:
        self.allocations = allocations
        self._device = device
        self._table = functools.lru_cache(maxsize=_REMEMBERED_TABLES)(self._new_table)
        # Each direction has its own lanes, or two engines that send to each other could deadlock.
        self._outbound, self._inbound = (
            _Lanes([_Lane(device, allocations[0].new_empty(piece_bytes)) for _ in range(lanes)])
            for _ in range(2)
        )
        self._last_use = device.mark()
        self._callbacks = queue.SimpleQueue[tuple[Event, Callable[[], None]] | None]()
        threading.Thread(target=self._run_callbacks, name="kvrelay-events", daemon=True).start()

    def close(self) -> None:
        self._callbacks.put(None)

    def after_engine(self, callback: Callable[[], None]) -> None:
        self._callbacks.put((self._device.mark(), callback))

    def note_reserved(self) -> None:
        # A step that is still running may write to these blocks for their last owner.
        self._last_use = self._device.mark()

    def wait_until_writable(self) -> None:
        self._last_use.wait()

    def in_place(self, layer: LayerRanges) -> None:
        return None

    def read(self, layer: LayerRanges, consume: Visitor, on_wait: OnWait) -> None:
        with self._outbound.take(on_wait) as lane:
            self._download(lane, layer, consume)

    def read_back(self, layer: LayerRanges, consume: Visitor, on_wait: OnWait) -> None:
        with self._inbound.take(on_wait) as lane:
            self._download(lane, layer, consume)

    def write(self, layer: LayerRanges, fill: Visitor, on_wait: OnWait) -> None:
        with self._inbound.take(on_wait) as lane:
            for piece in lane.pieces(layer.ranges):
                fill([piece.host_bytes()])
                piece.upload(self._table(layer.allocation, layer.offset, piece.width))

    def _download(self, lane: "_Lane", layer: LayerRanges, consume: Visitor) -> None:
        def start(piece: _Piece) -> None:
            piece.download(self._table(layer.allocation, layer.offset, piece.width))

        pieces = lane.pieces(layer.ranges)
        for piece in pieces[:2]:
            start(piece)
        for piece, next_in_buffer in itertools.zip_longest(pieces, pieces[2:]):
            consume([piece.host_bytes()])
            if next_in_buffer:
                start(next_in_buffer)

    def _new_table(self, allocation: int, offset: int, width: int) -> torch.Tensor:
        return as_table(self.allocations[allocation][offset:], width)

    def _run_callbacks(self) -> None:
        while entry := self._callbacks.get():
            event, callback = entry
            try:
                event.wait()
                callback()
            except Exception:
                logger.exception("kvrelay could not publish a layer")


@functools.lru_cache(maxsize=64)
def _rows_by_piece(ranges: Ranges, piece_bytes: int) -> tuple[int, Sequence[torch.Tensor]]:
    """The ranges as rows of the widest table that fits them: its width, and each piece's rows."""
    width = widest_row(piece_bytes, ranges)
    return width, row_indices(ranges, width).split(piece_bytes // width)


class _Buffer:
    """Page-locked ("pinned") host memory, which the host may touch only between copies."""

    def __init__(self, stream: Stream, pinned: torch.Tensor) -> None:
        self.pinned = pinned
        self.bytes = pinned.numpy().data
        self._stream = stream
        self._copy: Event | None = None

    def submit(self, copy: Callable[[], None]) -> None:
        # vLLM may have made the cache in inference mode, which is per thread.
        self._copy = self._stream.submit(torch.inference_mode()(copy))

    def settle(self) -> None:
        """Wait for the last copy, after which the host may touch the bytes."""
        if self._copy:
            self._copy.wait()
            self._copy = None


class _Piece:
    """Some rows of a layer, and their place in a lane. It serves every layer with those rows."""

    def __init__(
        self, rows: torch.Tensor, width: int, buffer: _Buffer, dense: torch.Tensor
    ) -> None:
        self.width = width
        self._host_rows = rows
        self._buffer = buffer
        self._size = size = len(rows) * width
        self._pinned = buffer.pinned[:size].view(-1, width)
        self._dense = dense[:size].view(-1, width)

    def host_bytes(self) -> memoryview:
        self._buffer.settle()
        return self._buffer.bytes[: self._size]

    def download(self, table: torch.Tensor) -> None:
        def copy() -> None:
            torch.index_select(table, 0, self._rows, out=self._dense)
            self._pinned.copy_(self._dense, non_blocking=True)

        self._buffer.submit(copy)

    def upload(self, table: torch.Tensor) -> None:
        def copy() -> None:
            self._dense.copy_(self._pinned, non_blocking=True)
            table.index_copy_(0, self._rows, self._dense)

        self._buffer.submit(copy)

    @functools.cached_property
    def _rows(self) -> torch.Tensor:
        # The first copy creates this tensor, so it is allocated on the only stream that uses it.
        return self._host_rows.to(self._dense.device, non_blocking=True)


class _Lane:
    """A stream with two pinned buffers: one is on the socket while the other is being copied.

    The stream runs its copies in order, so they can all pass through one `dense` device buffer.
    """

    def __init__(self, device: Device, dense: torch.Tensor) -> None:
        stream = device.side_stream()
        self.buffers = [_Buffer(stream, device.pinned(len(dense))) for _ in range(2)]
        self._dense = dense
        self.pieces = functools.lru_cache(maxsize=16)(self._cut)

    def _cut(self, ranges: Ranges) -> list[_Piece]:
        if not ranges.starts:
            return []
        width, parts = _rows_by_piece(ranges, len(self._dense))
        turns = zip(parts, itertools.cycle(self.buffers))
        return [_Piece(rows, width, buffer, self._dense) for rows, buffer in turns]


class _Lanes:
    """A pool of lanes, which makes a thread wait while all are taken."""

    def __init__(self, lanes: Sequence[_Lane]) -> None:
        self._free = list(lanes)
        self._vacancies = threading.Semaphore(len(lanes))

    @contextmanager
    def take(self, on_wait: OnWait) -> Iterator[_Lane]:
        while not self._vacancies.acquire(timeout=ON_WAIT_SECONDS):
            on_wait()
        lane = self._free.pop()
        try:
            yield lane
        finally:
            try:
                for buffer in lane.buffers:
                    buffer.settle()
            finally:
                self._free.append(lane)
                self._vacancies.release()
