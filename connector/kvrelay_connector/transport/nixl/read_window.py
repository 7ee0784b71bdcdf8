"""The one-sided reads that one thread has under way."""

import contextlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from kvrelay_connector.transport.nixl.agent import FencedError, NixlError, ReadingAgent
from kvrelay_connector.transport.nixl.pieces import Piece
from kvrelay_connector.transport.nixl.sources import Source, Sources

# This many pieces keep the link busy, and are few enough that a cancelled read soon ends.
_WINDOW = 2
# NIXL can only be polled. A source that answers this quickly is polled without sleeping.
_FAST_SECONDS = 0.008
_LONGEST_PAUSE = 0.001


@dataclass(slots=True)
class _Read:
    piece: Piece
    started: tuple[ReadingAgent, int] | None = None
    callbacks: list[Callable[[], None]] = field(default_factory=list)


class ReadWindow:
    """Keeps at most `_WINDOW` pieces in flight from one source, and finishes them in order.

    When its `with` block ends, for whatever reason, each read has either finished or been fenced.
    """

    def __init__(
        self,
        sources: Sources,
        source: Source,
        timeout: float,
        on_progress: Callable[[], None] = lambda: None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self._sources = sources
        self._source = source
        self._timeout = timeout
        self._on_progress = on_progress
        self._check = check
        self._failures = source.failures
        self._reads: deque[_Read] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            # A healthy source finishes started reads in moments, which avoids fencing the agent.
            if kind and not issubclass(kind, NixlError | TimeoutError):
                with contextlib.suppress(OSError, FencedError):
                    self._finish_started()
        finally:
            for read in self._reads:
                if read.started:
                    self._sources.fence(read.started[0], self._source)

    def add(self, piece: Piece) -> None:
        """Start reading a piece, as soon as the window has room for it."""
        self._wait(leave=_WINDOW - 1)
        self._reads.append(_Read(piece))
        self._wait(leave=_WINDOW)

    def then(self, callback: Callable[[], None]) -> None:
        """Call back once all pieces added so far have arrived."""
        if self._reads:
            self._reads[-1].callbacks.append(callback)
        else:
            callback()

    def drain(self) -> None:
        """Wait for all pieces."""
        self._wait(leave=0)

    def _wait(self, leave: int) -> None:
        """Start every read, and wait until at most `leave` are unfinished."""
        while True:
            try:
                self._start_all()
                if len(self._reads) <= leave:
                    return
                finished = self._await_oldest()
            except FencedError:
                self._restart()
                continue
            for callback in finished.callbacks:
                callback()

    def _start_all(self) -> None:
        for read in self._reads:
            if not read.started:
                agent = self._sources.agent(self._while_registering)
                handle = agent.prepare(self._source.exposure, *read.piece)
                read.started = agent, handle
                agent.start(handle)

    def _while_registering(self) -> None:
        """The wait for a new agent is no fault of the link, so the read must not look stalled."""
        self._check()
        self._on_progress()

    def _restart(self) -> None:
        """Mark reads to be started again, because another thread has fenced their agent.

        Reading twice does no harm. But if this source caused the fence, the read fails instead:
        otherwise each of its reads in turn would cost a timeout and a new agent.
        """
        if self._source.failures > self._failures:
            raise NixlError("another read from it could not be finished")
        for read in self._reads:
            if read.started and read.started[0].fenced:
                read.started = None

    def _finish_started(self) -> None:
        while self._reads and self._reads[0].started:
            self._await_oldest()

    def _await_oldest(self) -> _Read:
        assert self._reads[0].started
        agent, handle = self._reads[0].started
        began = time.monotonic()
        while not agent.finish(handle):
            now = time.monotonic()
            # Reads from one peer queue on one link, so any of them shows that it is moving.
            if self._source.heard > began:
                self._on_progress()
            if now - max(began, self._source.heard) > self._timeout:
                raise TimeoutError(f"silent for {self._timeout:g} s")
            if not (self._source.fast and now - began < _FAST_SECONDS):
                time.sleep(min((now - began) / 8, _LONGEST_PAUSE))
        self._source.heard = time.monotonic()
        self._source.fast = self._source.heard - began < _FAST_SECONDS
        self._on_progress()
        return self._reads.popleft()
