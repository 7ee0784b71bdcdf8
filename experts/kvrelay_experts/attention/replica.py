"""One FFN worker, as a rank sees it: a connection for each micro-batch, or none."""

import socket
import struct
from collections.abc import Mapping

import torch

from kvrelay.v1 import PROTOCOL_VERSION
from kvrelay.v1.experts_pb2 import CallerFrame, ExpertCall, ExpertHello, ExpertReplica, WorkerFrame
from kvrelay_connector.transport.connection import Connection, ProtocolError, wrap
from kvrelay_core.address import Address
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.timing import duration
from kvrelay_experts.wire import MAX_FRAME_BYTES, Batch, memory


class Refused(OSError):
    """The worker has said why it will not serve."""


class Line:
    """A connection that carries one call at a time. Every failure is an OSError."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def send(self, layer: str, batch: Batch, traceparent: str) -> None:
        tokens, hidden_size = batch.hidden.shape
        call = ExpertCall(
            layer=layer,
            tokens=tokens,
            hidden_size=hidden_size,
            top_k=batch.ids.shape[1],
            traceparent=traceparent,
        )
        self._connection.send(CallerFrame(call=call), batch.segments())

    def receive_into(self, output: torch.Tensor) -> None:
        size = self.expect("result").result.size
        if size != output.nbytes:
            raise ProtocolError(f"expected a result of {output.nbytes} bytes, not {size}")
        self._connection.receive_into([memory(output)])

    def expect(self, kind: str) -> WorkerFrame:
        while (frame := self._connection.receive(WorkerFrame, MAX_FRAME_BYTES)).HasField("working"):
            pass
        if frame.HasField("refusal"):
            raise Refused(frame.refusal)
        if frame.WhichOneof("kind") != kind:
            raise ProtocolError(f"expected {kind}, not {frame.WhichOneof('kind')}")
        return frame

    def close(self) -> None:
        self._connection.close()


class Replica:
    def __init__(self, entry: ExpertReplica) -> None:
        self.entry = entry
        self.lines: list[Line] = []
        self.problem = "has not been reached yet"
        self.retired = False

    def hang_up(self) -> None:
        lines, self.lines = self.lines, []
        for line in lines:
            line.close()


class Dialer:
    def __init__(
        self, fingerprint: Mapping[str, str], credentials: ClusterCredentials, timeout: float
    ) -> None:
        self._timeout = timeout
        self._tls = credentials.tls.client_context() if credentials.tls else None
        self._hello = ExpertHello(
            protocol_version=PROTOCOL_VERSION,
            cluster_token=credentials.token.value,
            fingerprint=fingerprint,
            silence_timeout=duration(timeout),
        )

    def dial(self, entry: ExpertReplica) -> Line:
        """A line to a worker that has confirmed that it holds these very weights."""
        peer = Address.parse(entry.address)
        sock = socket.create_connection((peer.host, peer.port), self._timeout)
        try:
            if self._tls:
                sock = self._tls.wrap_socket(sock, server_hostname=peer.host)
            connection = wrap(sock)
            connection.set_silence_timeout(self._timeout)
            # A frozen worker reads nothing, so a large call would block in sending.
            limit = struct.pack("ll", *divmod(round(self._timeout * 1e6), 1_000_000))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
            frame = CallerFrame(hello=self._hello)
            frame.hello.shard.CopyFrom(entry.shard)
            connection.send(frame)
            line = Line(connection)
            line.expect("welcome")
        except OSError:
            sock.close()
            raise
        return line
