"""Takes Warm and Disconnect from an engine's scheduler to its workers.

All other instructions travel with a step, but an idle engine does not step and nothing can wake
it. Its workers' KV listeners are always awake, so these two go there.
"""

import contextlib
import logging
import queue
import threading

from kvrelay.v1.connector_pb2 import Command
from kvrelay.v1.kv_pb2 import Errand, ReaderFrame
from kvrelay.v1.types_pb2 import Engine
from kvrelay_connector.transport.connection import Connection
from kvrelay_connector.transport.dialer import Dialer
from kvrelay_core.credentials import ClusterCredentials

logger = logging.getLogger("vllm.kvrelay")

_BACKLOG = 1024
_DIAL_SECONDS = 5.0


class Messenger:
    """It may lose a command. A read opens what was not warmed, and drops peers that are gone."""

    def __init__(self, engine: Engine, credentials: ClusterCredentials) -> None:
        self._engine = engine
        self._dialer = Dialer(credentials)
        self._connections: dict[str, Connection] = {}
        self._commands = queue.SimpleQueue[Command | None]()
        threading.Thread(target=self._run, name="kvrelay-messenger", daemon=True).start()

    def deliver(self, command: Command) -> None:
        """Never blocks."""
        if self._commands.qsize() < _BACKLOG:
            self._commands.put(command)

    def close(self) -> None:
        self._commands.put(None)

    def _run(self) -> None:
        while (command := self._commands.get()) is not None:
            errand = Errand(incarnation=self._engine.incarnation, topology=self._engine.topology)
            if command.HasField("warm"):
                errand.warm.CopyFrom(command.warm)
            else:
                errand.disconnect.CopyFrom(command.disconnect)
            for rank in self._engine.ranks:
                try:
                    self._tell(rank.address, ReaderFrame(errand=errand))
                except OSError as error:
                    logger.warning("Cannot reach this engine's rank at %s: %s", rank.address, error)
        for connection in self._connections.values():
            connection.close()

    def _tell(self, address: str, frame: ReaderFrame) -> None:
        # One connection per rank keeps the errands in order.
        connection = self._connections.pop(address, None)
        if connection and connection.has_ended():
            connection.close()
            connection = None
        connection = connection or self._dialer.dial(address, _DIAL_SECONDS)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            connection.send(frame)
            on_failure.pop_all()
        self._connections[address] = connection
