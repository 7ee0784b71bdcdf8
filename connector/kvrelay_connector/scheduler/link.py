"""The connector's stream to its sidecar, kept on threads of its own."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

import grpc

from kvrelay.v1.connector_pb2 import AttachRequest, Command, Holdings, Report
from kvrelay.v1.connector_pb2_grpc import ConnectorServiceStub
from kvrelay.v1.types_pb2 import Engine
from kvrelay_core.credentials import Token
from kvrelay_core.rpc import CHANNEL_OPTIONS
from kvrelay_core.timing import Pulse

logger = logging.getLogger("vllm.kvrelay")

_RETRY_SECONDS = 1.0


class _Signal(Enum):
    BEAT = auto()
    END = auto()


_Outbox = queue.SimpleQueue[Report | _Signal]


@dataclass(frozen=True, slots=True)
class Received:
    time: float
    command: Command


class SidecarLink:
    """Never blocks the engine's thread, and keeps the heartbeat going through its longest step."""

    def __init__(
        self, target: str, token: Token, engine: Engine, holdings: Callable[[], Holdings]
    ) -> None:
        self.pulse = Pulse()
        self._target = target
        self._token = token
        self._engine = engine
        self._holdings = holdings
        self._inbox: deque[Received] = deque()
        self._outbox: _Outbox | None = None
        self._closed = threading.Event()
        self._channel = grpc.insecure_channel(target, CHANNEL_OPTIONS)
        threading.Thread(target=self._run, name="kvrelay-link", daemon=True).start()

    @property
    def attached(self) -> bool:
        return self._outbox is not None

    def send(self, reports: Iterable[Report]) -> None:
        if (outbox := self._outbox) is not None:
            for report in reports:
                outbox.put(report)

    def receive(self) -> Iterator[Received]:
        while self._inbox:
            yield self._inbox.popleft()

    def close(self) -> None:
        self._closed.set()
        self._channel.close()

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                self._attach()
            except grpc.RpcError as error:
                if not self._closed.is_set():
                    logger.warning("No sidecar at %s: %s", self._target, error.details())
            self._closed.wait(_RETRY_SECONDS)

    def _attach(self) -> None:
        outbox = _Outbox()
        responses = ConnectorServiceStub(self._channel).Attach(
            self._requests(outbox), metadata=self._token.metadata, wait_for_ready=True
        )
        try:
            for response in responses:
                self._outbox = outbox
                if response.HasField("timing"):
                    self.pulse = Pulse.from_proto(response.timing)
                    outbox.put(_Signal.BEAT)  # The next was due by the old interval.
                elif response.HasField("command"):
                    self._inbox.append(Received(time.monotonic(), response.command))
        finally:
            self._outbox = None
            outbox.put(_Signal.END)

    def _requests(self, outbox: _Outbox) -> Iterator[AttachRequest]:
        yield AttachRequest(engine=self._engine)
        while True:
            yield AttachRequest(report=Report(holdings=self._holdings()))
            next_beat = time.monotonic() + self.pulse.heartbeat_interval
            while (left := next_beat - time.monotonic()) > 0:
                try:
                    report = outbox.get(timeout=left)
                except queue.Empty:
                    break
                if report is _Signal.END:
                    return
                if report is _Signal.BEAT:
                    break
                yield AttachRequest(report=report)
