"""Shares a worker's exports between the engine's thread, which fills them, and their readers."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from kvrelay.v1.kv_pb2 import Read, Receipt
from kvrelay_connector.messages import Grant, Revoke
from kvrelay_connector.worker.exports import Exports, Reading

T = TypeVar("T")


class Publisher:
    def __init__(self, exports: Exports) -> None:
        self._exports = exports
        self._changed = threading.Condition()

    @property
    def layers_computed(self) -> int:
        return self._exports.layers_computed

    # For the engine's thread.

    def follow(self, instruction: Grant | Revoke) -> None:
        with self._changed:
            if isinstance(instruction, Grant):
                self._exports.grant(time.monotonic(), instruction)
            else:
                self._exports.revoke(instruction.lease_id)
            self._changed.notify_all()

    def layer_computed(self, layer: int) -> None:
        with self._changed:
            self._exports.layer_computed(time.monotonic(), layer)
            self._changed.notify_all()

    def finish_step(self) -> None:
        with self._changed:
            if self._exports.finish_step(time.monotonic()):
                self._changed.notify_all()

    # For a transport's threads. Each raises ReadError once the read can no longer count.

    def open(self, read: Read, timeout: float) -> Reading | None:
        return self._wait(lambda: self._exports.open(read), timeout)

    def wait_for_layer(self, reading: Reading, layer: int, timeout: float) -> bool:
        return self._wait(lambda: reading.is_ready(layer), timeout)

    def confirm(self, reading: Reading) -> Receipt:
        with self._changed:
            return reading.confirm(time.monotonic())

    def _wait(self, condition: Callable[[], T], timeout: float) -> T:
        with self._changed:
            return self._changed.wait_for(condition, timeout)
