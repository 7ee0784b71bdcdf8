"""Follows one stream, so that another engine can continue it. There are two ways to do that.

A plain completion or chat shows its tokens, so the gateway *resumes* it from a `Transcript`, and
any engine will do. Other streams are *replayed* from a `Recording`, which takes engines that run
kvrelay's middleware.
"""

from collections.abc import AsyncIterator

from kvrelay_core.replay import Replay
from kvrelay_sidecar.api import events
from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.recording import Recording
from kvrelay_sidecar.api.resumption import Resumption
from kvrelay_sidecar.api.routes import CHAT, Route
from kvrelay_sidecar.api.token_text import Detokenize
from kvrelay_sidecar.api.transcript import Transcript


class Continuation:
    """Writes each engine's request, and turns each engine's events into the client's."""

    def __init__(self, route: Route, body: Body) -> None:
        self.transcript = Transcript(route, body)
        self.recording = Recording()
        self._resumption: Resumption | None = None

    @property
    def obstacle(self) -> str:
        """Why the stream cannot be continued either way, or "" while it can."""
        return (self.recording if self.recording.is_marked else self.transcript).obstacle

    @property
    def finished(self) -> bool:
        """Whether the gateway can write the rest of the stream without any engine."""
        return self.transcript.finished and not self.recording.is_marked

    @property
    def is_at_clean_break(self) -> bool:
        """Whether there is more to write, and another engine could go on without repeating any."""
        if self.recording.is_marked:
            return not self.recording.is_complete
        return self.transcript.ends_in_text and not self.transcript.finished

    @property
    def is_resumed(self) -> bool:
        return self._resumption is not None

    @property
    def is_over(self) -> bool:
        """Whether a stop string has ended the stream, although its engine is still going."""
        return self._resumption is not None and self._resumption.over

    def catch_up(self) -> None:
        self.transcript.catch_up()

    def note_reasoning_parser(self) -> None:
        """The engine is known to have one, so its chats cannot be resumed."""
        if self.transcript.route is CHAT:
            self.transcript.obstacle = self.transcript.obstacle or "a reasoning parser"

    def first_request(self) -> Body:
        transcript = self.transcript
        route, resumable = transcript.route, not transcript.obstacle
        if not transcript.body.flag("stream") or (resumable and route is not CHAT):
            return transcript.request()
        return self._with(Replay(only_if_parsed=resumable))

    async def next_request(self, detokenize: Detokenize) -> Body:
        if self.recording.is_marked:
            return self._with(self.recording.replay())
        self._resumption = await Resumption.of(self.transcript, detokenize)
        return self._resumption.request()

    def record(self, arrived: bytes) -> bytes:
        """The client's form of an engine's events, for a stream that is not resumed."""
        return self.transcript.record(self.recording.take(arrived))

    async def rewrite(self, arrived: bytes) -> AsyncIterator[bytes]:
        """The same for a stream that is resumed, one event at a time."""
        assert self._resumption
        for event in events.split_events(arrived):
            yield await self._resumption.rewrite(event)
            if self._resumption.over:
                return

    def _with(self, replay: Replay) -> Body:
        return self.transcript.request().edited(kv_transfer_params=replay.to_params())
