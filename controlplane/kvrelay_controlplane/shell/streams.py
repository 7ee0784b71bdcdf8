"""The open streams to the sidecars, and the batching of their messages into few gRPC frames.

The larger a cluster is, the more seldom one stream has two messages to send at the same moment. So
a message that no request waits for may linger, for a time in proportion to the cluster's size. The
rate of frames that carry only such messages then stays about constant as the cluster grows. When a
thousand instances join at once, each sidecar gets a few frames a second and not a thousand.
"""

from collections.abc import Iterable

import grpc

from kvrelay.v1.cluster_pb2 import Batching, JoinResponse
from kvrelay.v1.types_pb2 import TRANSFER_STATE_COMPLETED
from kvrelay_controlplane.shell.bounded_outbox import BoundedOutbox
from kvrelay_core.timing import Timings, duration

Stream = BoundedOutbox[JoinResponse]

_LINGER_PER_STREAM = 0.0005
_LEAST_LINGER = 0.002


def linger_for(streams: int, timings: Timings) -> float:
    """The seconds that a message may linger.

    The value changes only when the number of streams crosses a power of two, because each change
    must be sent to every sidecar.
    """
    rounded_down = (1 << streams.bit_length()) // 2
    linger = max(rounded_down * _LINGER_PER_STREAM, _LEAST_LINGER)
    return min(linger, timings.heartbeat_interval / 4)


_BOOKKEEPING = ("renewal", "resync", "warm", "answer_keys")


def is_urgent(message: JoinResponse) -> bool:
    """Whether a request or a pin waits for this message, so that it must not linger."""
    match message.WhichOneof("kind"):
        case "heartbeat" | "directory":
            return False
        case "command":
            return message.command.WhichOneof("kind") not in _BOOKKEEPING
        case "transfer_ended":
            ended = message.transfer_ended
            completed = ended.state == TRANSFER_STATE_COMPLETED
            return not completed or ended.stop_prefill or ended.fail_request
    return True


class Streams:
    """The current stream of each sidecar, by instance id."""

    def __init__(self) -> None:
        self._open: dict[str, Stream] = {}
        self._linger = 0.0

    def open(self, instance_id: str, *, batching: bool) -> Stream:
        self.close(instance_id, grpc.StatusCode.ABORTED, "a newer stream has this instance's id")
        stream = self._open[instance_id] = BoundedOutbox(JoinResponse)
        stream.batching = batching
        self._set_linger(stream)
        return stream

    def is_current(self, instance_id: str, stream: Stream) -> bool:
        return self._open.get(instance_id) is stream

    def close(self, instance_id: str, code: grpc.StatusCode, details: str = "") -> None:
        if (stream := self._open.pop(instance_id, None)) is not None:
            stream.close(code, details)

    def close_all(self, code: grpc.StatusCode, details: str) -> None:
        for instance_id in list(self._open):
            self.close(instance_id, code, details)

    def send(self, instance_id: str, message: JoinResponse) -> None:
        if (stream := self._open.get(instance_id)) is not None:
            stream.post_encoded(message.SerializeToString(), urgent=is_urgent(message))

    def broadcast(self, instance_ids: Iterable[str], message: JoinResponse) -> None:
        encoded, urgent = message.SerializeToString(), is_urgent(message)
        for stream in map(self._open.get, instance_ids):
            if stream is not None:
                stream.post_encoded(encoded, urgent=urgent)

    def update_linger(self, timings: Timings) -> None:
        """Call this when the number of streams or the timings may have changed."""
        if (linger := linger_for(len(self._open), timings)) != self._linger:
            self._linger = linger
            for stream in self._open.values():
                self._set_linger(stream)

    def _set_linger(self, stream: Stream) -> None:
        if stream.batching:
            stream.linger = self._linger
            update = JoinResponse(batching=Batching(linger=duration(self._linger)))
            stream.post(update, urgent=False)
