"""A worker's KV listener."""

import contextlib
import logging
import socket
from collections.abc import Callable

from kvrelay.v1.kv_pb2 import ReaderFrame, SourceFrame
from kvrelay.v1.types_pb2 import FAILURE_REASON_LINK_FAILED, Failure
from kvrelay_connector.state.errors import ReadError
from kvrelay_connector.transport.acceptor import Acceptor, greeting
from kvrelay_connector.transport.connection import KV_PROTOCOL_VERSION, Connection, ProtocolError
from kvrelay_core.credentials import ClusterCredentials

logger = logging.getLogger("vllm.kvrelay")

MAX_CONNECTIONS = 1024
_HELLO_BYTES = 4096


class KvServer:
    """Checks each connection's hello, and then passes its frames to `answer`, one at a time."""

    def __init__(
        self,
        listener: socket.socket,
        credentials: ClusterCredentials,
        answer: Callable[[Connection, ReaderFrame], None],
    ) -> None:
        self._answer = answer
        self._token = credentials.token
        self._acceptor = Acceptor(listener, credentials.tls, MAX_CONNECTIONS, self._serve, logger)

    def close(self) -> None:
        self._acceptor.close()

    def _serve(self, connection: Connection) -> None:
        # After the hello this end has no timeout, and leaves it to the sink to report failures.
        # On a slow link a sink is silent for as long as it takes to receive what has been sent.
        with contextlib.suppress(RuntimeError):
            try:
                self._greet(connection)
                while True:
                    self._answer(connection, connection.receive(ReaderFrame))
            except ReadError as error:
                connection.send(SourceFrame(failure=error.failure))
            except ProtocolError as error:
                logger.warning("Refused a KV connection: %s", error)
                failure = Failure(reason=FAILURE_REASON_LINK_FAILED, detail=str(error))
                connection.send(SourceFrame(failure=failure))

    def _greet(self, connection: Connection) -> None:
        with greeting(connection):
            frame = connection.receive(ReaderFrame, _HELLO_BYTES)
        ours, theirs = KV_PROTOCOL_VERSION, frame.hello.protocol_version
        if theirs != ours:
            raise ProtocolError(f"expected a hello of protocol {ours}, not {theirs}")
        if not self._token.admits(frame.hello.cluster_token):
            raise ProtocolError("the cluster token is missing or wrong")
