"""How both ends of every kvrelay gRPC connection are opened."""

import grpc

from kvrelay_core.credentials import MutualTls
from kvrelay_core.errors import SetupError

MAX_MESSAGE_BYTES = 64 << 20

_BOTH_ENDS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Estimating the bandwidth costs a ping after each heartbeat, and our messages are small.
    ("grpc.http2.bdp_probe", 0),
)

# Without this, a second server would silently share a taken port.
SERVER_OPTIONS = (*_BOTH_ENDS, ("grpc.so_reuseport", 0))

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


def bind(server: grpc.aio.Server, what: str, target: str, tls: MutualTls | None = None) -> int:
    """Have `server` listen on `target`, and return its port."""
    try:
        if tls:
            return server.add_secure_port(target, tls.grpc_server())
        return server.add_insecure_port(target)
    except RuntimeError as error:
        raise SetupError(f"{what} cannot listen on {target}") from error
