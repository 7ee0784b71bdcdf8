"""Sends three of the control plane's commands straight to an engine's workers.

They are Warm (connect to a source ahead of its first read), Disconnect (drop the connections to one
that has left), and a transfer's later pull orders. Everything else reaches the workers with a step.
But nothing can wake an idle engine, so the first two would never arrive, and a busy engine's next
step may be tens of milliseconds away. The workers' KV listeners are always awake, so these commands
go there, each in an `Errand` frame of `kv.proto`.
"""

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


class CommandSender:
    """Sends commands to all of the engine's workers, from threads of its own.

    It may lose a command, which costs only time: a read opens any connection that was not warmed
    and drops those of peers that are gone, and every pull order also travels with the next step.
    """

    def __init__(self, engine: Engine, credentials: ClusterCredentials) -> None:
        self._engine = engine
        # A worker can take seconds to warm a connection, and orders must not queue behind that.
        self._connecting = _Channel(engine, credentials)
        self._ordering = _Channel(engine, credentials)

    def deliver(self, command: Command) -> None:
        """Queue a command without blocking."""
        incarnation, topology = self._engine.incarnation, self._engine.topology
        match command.WhichOneof("kind"):
            case "warm":
                self._connecting.put(
                    Errand(incarnation=incarnation, topology=topology, warm=command.warm)
                )
            case "disconnect":
                self._connecting.put(Errand(incarnation=incarnation, disconnect=command.disconnect))
            case "pull_order":
                self._ordering.put(Errand(incarnation=incarnation, pull_order=command.pull_order))

    def close(self) -> None:
        self._connecting.close()
        self._ordering.close()


class _Channel:
    """A thread with one connection to each rank, which sends its commands in order."""

    def __init__(self, engine: Engine, credentials: ClusterCredentials) -> None:
        self._addresses = [rank.address for rank in engine.ranks]
        self._dialer = Dialer(credentials)
        self._connections: dict[str, Connection] = {}
        self._unreachable: set[str] = set()
        self._queue = queue.SimpleQueue[Errand | None]()
        threading.Thread(target=self._run, name="kvrelay-commands", daemon=True).start()

    def put(self, errand: Errand) -> None:
        if self._queue.qsize() < _BACKLOG:
            self._queue.put(errand)

    def close(self) -> None:
        self._queue.put(None)

    def _run(self) -> None:
        while (errand := self._queue.get()) is not None:
            frame = ReaderFrame(errand=errand)
            for address in self._addresses:
                try:
                    self._send(address, frame)
                except OSError as error:
                    if address not in self._unreachable:
                        logger.warning("Cannot reach this engine's rank at %s: %s", address, error)
                    self._unreachable.add(address)
                else:
                    self._unreachable.discard(address)
        for connection in self._connections.values():
            connection.close()

    def _send(self, address: str, frame: ReaderFrame) -> None:
        connection = self._connections.pop(address, None)
        if connection and connection.has_ended():
            connection.close()
            connection = None
        connection = connection or self._dialer.dial(address, _DIAL_SECONDS)
        with connection.closed_on_error():
            connection.send(frame)
        self._connections[address] = connection
