"""The few operations that kvrelay needs of an accelerator, and their CUDA implementation."""

from collections.abc import Callable
from typing import Protocol

import torch


class Event(Protocol):
    """A point in a stream's queue of work."""

    def wait(self) -> None:
        """Sleep until the work before it is done. The calling thread may then use the device."""


class Stream(Protocol):
    """A queue of work on the device, as a CUDA stream is."""

    def submit(self, work: Callable[[], None]) -> Event:
        """Queue tensor operations. They take effect in order, at any time up to the event."""


class Device(Protocol):
    """The accelerator that holds a worker's KV cache. Tests put a stand-in in its place."""

    def mark(self) -> Event:
        """An event after all that the calling thread has queued on its own stream."""

    def side_stream(self) -> Stream:
        """A stream that neither waits for the engine's stream nor holds it up."""

    def pinned(self, size: int) -> torch.Tensor:
        """Host bytes that the device can copy to and from by itself."""


class CudaDevice:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def mark(self) -> Event:
        return _CudaEvent(torch.cuda.current_stream(self._device))

    def side_stream(self) -> Stream:
        # A gather is brief, and with a high priority it does not queue behind a long prefill.
        return _CudaStream(torch.cuda.Stream(self._device, priority=-1))

    def pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class _CudaStream:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def submit(self, work: Callable[[], None]) -> Event:
        _select(self._stream.device)
        with torch.cuda.stream(self._stream):
            work()
        return _CudaEvent(self._stream)


class _CudaEvent:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._device = stream.device
        self._event = torch.cuda.Event(blocking=True)  # Otherwise a waiting thread spins.
        self._event.record(stream)

    def wait(self) -> None:
        _select(self._device)
        if not self._event.query():  # Asking first spares a hand-over of the GIL.
            self._event.synchronize()


def _select(device: torch.device) -> None:
    """Select the device for this thread. A new thread starts on device 0, where its first call
    would open a context on another rank's GPU."""
    torch.cuda.set_device(device)
