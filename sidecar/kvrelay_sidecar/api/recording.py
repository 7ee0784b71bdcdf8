"""The gateway's part in replaying a stream, which `kvrelay_core/replay.py` explains."""

import hashlib
import re

from kvrelay_core.replay import MARK, Replay
from kvrelay_sidecar.api.events import ends_stream, is_error, split_events
from kvrelay_sidecar.api.transcript import Inexact

MAX_RECORDING_BYTES = 8 << 20
_MAX_UNREAD_BYTES = 64 << 10
_MARK = re.compile(rb"^%s(\w+) (.*)\n\n" % MARK, re.MULTILINE)
_COMMENT = re.compile(rb"^:.*\n\n", re.MULTILINE)
_MINTED = re.compile(
    rb'("(?:id|item_id|call_id|signature|system_fingerprint|created|created_at)":)("[^"\\]*"|\d+)'
)
"""The values that each engine makes up for itself. Generated text cannot match, since its quotes
are escaped. An object that the client sent can, and then has the same value on each engine."""


class _Summary:
    """As much of a run of events as it takes to tell whether another run is the same."""

    def __init__(self) -> None:
        self.count = 0
        self.digest = hashlib.sha256()
        """Of the events without their minted values."""
        self.minted: dict[bytes, None] = {}
        """Those values, in the order in which they first appeared."""

    def add(self, events: bytes) -> None:
        events = _COMMENT.sub(b"", events)
        self.count += events.count(b"\n\n")
        self.minted.update((value, None) for _, value in _MINTED.findall(events))
        self.digest.update(_MINTED.sub(b"", events))


class Recording:
    """The steps of one stream, and a summary of the events that its client has been sent."""

    def __init__(self) -> None:
        self.is_marked = False
        """Whether the engine has sent any mark. Without kvrelay's middleware, it never does."""
        self.obstacle = ""
        """Why the stream cannot be replayed, or "" while it can."""
        self.steps: list[bytes] = []
        self.is_complete = False
        """Whether the steps hold the whole output."""
        self._size = 0
        self._sent = _Summary()
        self._unread = bytearray()
        """Events that have been sent, and are not in `_sent` yet."""
        self._repeated: _Summary | None = None
        """The events that a new engine has written again, until it has caught up with `_sent`."""
        self._renames: dict[bytes, bytes] = {}
        """The value that the client knows, for each that the current engine has minted instead."""

    def replay(self) -> Replay:
        """What to ask of the next engine, whose events then go to `take`."""
        self._summarise()
        self._repeated, self._renames = _Summary(), {}
        return Replay(b" ".join(self.steps).decode())

    def take(self, arrived: bytes) -> bytes:
        """Keep the marks among an engine's events, and return the events that the client needs."""
        if MARK in arrived:
            for kind, value in _MARK.findall(arrived):
                self._take_mark(kind, value)
            arrived = _MARK.sub(b"", arrived)
        if self._repeated:
            arrived = self._skip_repeats(self._repeated, arrived)
        if self._renames:
            arrived = _MINTED.sub(lambda m: m[1] + self._renames.get(m[2], m[2]), arrived)
        if self.is_marked and not self.obstacle:
            self._unread += arrived
            if len(self._unread) > _MAX_UNREAD_BYTES:
                self._summarise()
        return arrived

    def _take_mark(self, kind: bytes, value: bytes) -> None:
        self.is_marked = True
        if kind == b"cannot":
            self.obstacle = value.decode()
        elif kind in (b"step", b"last") and not self.obstacle:
            self.steps.append(value)
            self.is_complete = kind == b"last"
            self._size += len(value) + 1
            if self._size > MAX_RECORDING_BYTES:
                self.steps.clear()
                self.obstacle = f"over {MAX_RECORDING_BYTES} bytes of tokens and log-probabilities"

    def _summarise(self) -> None:
        self._sent.add(bytes(self._unread))
        self._unread.clear()

    def _skip_repeats(self, repeated: _Summary, arrived: bytes) -> bytes:
        sent, skipped = self._sent, 0
        for event in split_events(arrived):
            if repeated.count == sent.count:
                break
            if is_error(event) or ends_stream(event):
                raise Inexact("an engine that ended the replay early")
            repeated.add(event)
            skipped += len(event)
        if repeated.count == sent.count:
            same = repeated.digest.digest() == sent.digest.digest()
            if not same or len(repeated.minted) != len(sent.minted):
                raise Inexact("an engine that writes other events for the same tokens")
            self._renames = dict(zip(repeated.minted, sent.minted, strict=True))
            self._repeated = None
        return arrived[skipped:]
