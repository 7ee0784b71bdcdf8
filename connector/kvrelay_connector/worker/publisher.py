"""Shares a worker's exports between the engine's thread, which fills them, and their readers."""

import threading
import time
from collections.abc import Collection, Iterable

from kvrelay.v1.kv_pb2 import Read, Receipt
from kvrelay_connector.memory.host import Memory
from kvrelay_connector.state.exports import Exports, Reading, Step
from kvrelay_connector.state.messages import Grant, Revoke, Vouch


class Publisher:
    """Marks layers as readable, and wakes the threads that wait to send them.

    On a GPU, a layer's hook means only that its kernels are queued, and a whole step may be queued
    behind another that is still running. So a layer becomes readable when the device has finished
    it, and in the step that it belongs to. A revocation takes effect at once.
    """

    def __init__(self, exports: Exports, layers: int, memory: Memory) -> None:
        self._exports = exports
        self._layers = range(layers)
        self._memory = memory
        self._changed = threading.Condition()

    @property
    def layers_computed(self) -> int:
        return self._exports.layers_computed

    # For the engine's thread.

    def apply(self, instruction: Grant | Vouch | Revoke) -> None:
        with self._changed:
            if isinstance(instruction, Grant):
                self._exports.grant(time.monotonic(), instruction)
            elif isinstance(instruction, Vouch):
                self._exports.vouch(instruction.lease_id)
            else:
                self._exports.revoke(instruction.lease_id)
            self._changed.notify_all()

    def layer_computed(self, *layers: int) -> None:
        if step := self._exports.step:
            self._memory.after_engine(lambda: self._publish(step, layers))
        else:
            # Nobody reads this step, so it costs no event and wakes no thread.
            self._exports.layers_computed += 1

    def finish_step(self) -> None:
        """Publish the layers whose hooks never fired."""
        if step := self._exports.close_step():
            self._memory.after_engine(lambda: self._publish(step, self._layers))

    # For a transport's threads. Each raises ReadError if no lease covers the read.

    def open(self, read: Read, timeout: float) -> Reading | None:
        """Wait for the read's grant, and return None if the time runs out."""
        with self._changed:
            return self._changed.wait_for(lambda: self._exports.open(read), timeout)

    def wait_for_any(self, reading: Reading, layers: Collection[int], timeout: float) -> int | None:
        """The first of these layers that may be read, or None if the time runs out."""
        with self._changed:
            self._changed.wait_for(lambda: reading.first_ready(layers) is not None, timeout)
            return reading.first_ready(layers)

    def confirm(self, reading: Reading, asked: float, timeout: float) -> Receipt | None:
        """Wait until the read's chunk is vouched for, and return None if the time runs out. The
        receipt's times count back from when it was `asked` for, which the sink knows too."""
        with self._changed:
            return self._changed.wait_for(lambda: reading.confirm(asked), timeout)

    def _publish(self, step: Step, layers: Iterable[int]) -> None:
        with self._changed:
            if self._exports.computed(time.monotonic(), step, layers):
                self._changed.notify_all()
