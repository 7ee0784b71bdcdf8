"""A rank's connections to one FFN worker."""

import socket
import struct
from collections.abc import Mapping

import torch

from kvrelay.v1.experts_pb2 import CallerFrame, ExpertCall, ExpertHello, ExpertReplica, WorkerFrame
from kvrelay_connector.transport.connection import Connection, ProtocolError, wrap
from kvrelay_core.address import Address
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.timing import duration
from kvrelay_experts.wire import FFN_PROTOCOL_VERSION, MAX_FRAME_BYTES, Batch, memory


class Refused(OSError):
    """The worker has refused the connection or the call. The message is its reason."""


class CallChannel:
    """A connection to a worker that carries one call at a time. Every failure is an OSError."""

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
        """The next frame, which must be of this kind. The worker's keep-alives are skipped."""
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
    """One FFN worker in the map, and this rank's connections to it."""

    def __init__(self, entry: ExpertReplica) -> None:
        self.entry = entry
        self.channels: list[CallChannel] = []
        """One channel for each micro-batch, or none at all while the worker is not connected."""
        self.problem = "has not been reached yet"
        """Why the worker is not connected, as the rest of a sentence that begins with its id."""
        self.removed = False
        """Whether the worker has left the map, after which it is never dialled again."""

    def disconnect(self) -> None:
        channels, self.channels = self.channels, []
        for channel in channels:
            channel.close()


class Dialer:
    """Opens a rank's connections to FFN workers."""

    def __init__(
        self, fingerprint: Mapping[str, str], credentials: ClusterCredentials, timeout: float
    ) -> None:
        self._timeout = timeout
        self._tls = credentials.tls.client_context() if credentials.tls else None
        self._token = credentials.token
        self._hello = ExpertHello(
            protocol_version=FFN_PROTOCOL_VERSION,
            fingerprint=fingerprint,
            silence_timeout=duration(timeout),
        )

    def dial(self, entry: ExpertReplica) -> CallChannel:
        """Connect to a worker, and have it confirm that it holds the expected model and shard."""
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
            frame.hello.cluster_token = self._token.value
            frame.hello.shard.CopyFrom(entry.shard)
            connection.send(frame)
            channel = CallChannel(connection)
            channel.expect("welcome")
        except OSError:
            sock.close()
            raise
        return channel
