"""The way that a read fails."""

from kvrelay.v1.types_pb2 import Failure, FailureReason


class ReadError(Exception):
    """A chunk does not count, whatever part of it has been written."""

    def __init__(self, reason: FailureReason.ValueType, detail: str) -> None:
        super().__init__(detail)
        self.failure = Failure(reason=reason, detail=detail)
