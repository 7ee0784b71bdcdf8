"""The gRPC options that both ends of every kvrelay connection use."""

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
