"""How both ends of every kvrelay gRPC connection are opened."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import grpc

from kvrelay_core.credentials import MutualTls
from kvrelay_core.errors import SetupError

MAX_MESSAGE_BYTES = 64 << 20
_REFUSAL_SECONDS = 0.5

_BOTH_ENDS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Estimating the bandwidth costs a ping after each heartbeat, and our messages are small.
    ("grpc.http2.bdp_probe", 0),
)

SERVER_OPTIONS = (
    *_BOTH_ENDS,
    # Without this, a second server would silently share a taken port.
    ("grpc.so_reuseport", 0),
    # A quiet watch may be pinged by its client or by a proxy. gRPC would hang up on the third ping.
    ("grpc.http2.max_ping_strikes", 0),
)

CHANNEL_OPTIONS = (
    *_BOTH_ENDS,
    # gRPC's own back-off grows to two minutes, long after a restarted peer is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
)


def open_channel(target: str, tls: MutualTls | None = None) -> grpc.aio.Channel:
    if tls:
        return grpc.aio.secure_channel(target, tls.grpc_client(), CHANNEL_OPTIONS)
    return grpc.aio.insecure_channel(target, CHANNEL_OPTIONS)


async def real_error(
    error: grpc.aio.AioRpcError, call_again: Callable[[], grpc.aio.StreamStreamCall[Any, Any]]
) -> grpc.aio.AioRpcError:
    """If a write meets the server's refusal, gRPC drops that and reports an internal error of its
    own. A second call, on which nothing is written, gets the refusal."""
    if error.code() is not grpc.StatusCode.INTERNAL:
        return error
    call = call_again()
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(call.code(), _REFUSAL_SECONDS)
            await call.read()
    except grpc.aio.AioRpcError as refusal:
        return refusal
    finally:
        call.cancel()
    return error


def why_unreachable(error: grpc.aio.AioRpcError, tls: MutualTls | None) -> str:
    """What TLS has to do with a connection that could not be made, or "" if nothing."""
    if tls is None:
        return ""
    try:
        tls.check_dates()
    except SetupError as ours:
        return str(ours)
    _, failed, cause = (error.details() or "").partition("handshake failed")
    return f"the TLS {failed}{cause}" if failed else ""


def bind(server: grpc.aio.Server, what: str, target: str, tls: MutualTls | None = None) -> int:
    """Have `server` listen on `target`, and return its port."""
    try:
        if tls:
            return server.add_secure_port(target, tls.grpc_server())
        return server.add_insecure_port(target)
    except RuntimeError as error:
        raise SetupError(f"{what} cannot listen on {target}") from error
