"""The error that ends a read, at either end of a transfer."""

from kvrelay.v1.types_pb2 import Failure, FailureReason


class ReadError(Exception):
    """A read has failed. Its chunk must not be used, even if some of it has been written."""

    def __init__(self, reason: FailureReason.ValueType, detail: str) -> None:
        super().__init__(detail)
        self.failure = Failure(reason=reason, detail=detail)
