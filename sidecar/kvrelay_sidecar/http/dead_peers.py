"""Detects that the host at a connection's far end has stopped acknowledging packets.

The control plane cannot detect this, since it may still reach both ends of a path that is cut. Nor
can a deadline on the answer, since a healthy engine may send nothing for minutes. But a reachable
host acknowledges data and keep-alive probes, however busy its processes are.

TCP_USER_TIMEOUT would be simpler, but it also ends a connection whose reader has only paused. That
is what a listener for clients wants, so `set_write_timeout` uses it.
"""

import asyncio
import socket
import struct
import sys
from collections.abc import Callable

GivesUp = Callable[[float], bool]
"""Whether to stop waiting for a host that has been silent for so many seconds."""

_LOOK_SECONDS = 0.5
_TCP_INFO = struct.Struct("=2xBB48xII")
"""Four fields of Linux's `struct tcp_info`: retransmits, probes, last_data_recv, last_ack_recv."""


class DeadPeerDetector:
    """Watches one call until `stop`, and calls `on_dead` with the seconds of silence if `gives_up`.

    A call that ends before the first check costs only a timer.
    """

    def __init__(
        self, transport: asyncio.BaseTransport, gives_up: GivesUp, on_dead: Callable[[float], None]
    ) -> None:
        self._transport = transport
        self._gives_up = gives_up
        self._on_dead = on_dead
        self._loop = asyncio.get_running_loop()
        self._began = self._loop.time()
        self._probing = False
        self._timer = self._loop.call_later(_LOOK_SECONDS, self._check)

    def stop(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        if sys.platform != "linux" or self._transport.is_closing():
            return
        sock = self._transport.get_extra_info("socket")
        if not self._probing:
            self._probing = True
            _probe_every_second(sock)
        # Silence from before the call does not count, as the host had nothing to acknowledge.
        silence = min(_silence(sock), self._loop.time() - self._began)
        if silence and self._gives_up(silence):
            self._on_dead(silence)
        else:
            self._timer = self._loop.call_later(_LOOK_SECONDS, self._check)


def _probe_every_second(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    # The most that Linux allows, so that the kernel is not the first to give up.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 127)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _silence(sock: socket.socket) -> float:
    """The seconds since the host's last packet, or 0 if no acknowledgement is overdue."""
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmits, probes, *heard_ms_ago = _TCP_INFO.unpack(info)
    # One unanswered probe is normal, since its answer may be on the way.
    return min(heard_ms_ago) / 1000 if retransmits or probes > 1 else 0.0


def set_write_timeout(listening: socket.socket, seconds: float) -> None:
    """Have the kernel close any connection of this listener whose client takes nothing of what it
    is sent for that long. A client that reads slowly, or that is sent nothing, is left alone."""
    if sys.platform == "linux":
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(seconds * 1000))
