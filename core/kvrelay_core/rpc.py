"""The gRPC options that both ends of every kvrelay connection use."""

MAX_MESSAGE_BYTES = 64 << 20

_SIZES = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
)

# Without this, a second server would silently share a taken port.
SERVER_OPTIONS = (*_SIZES, ("grpc.so_reuseport", 0))

CHANNEL_OPTIONS = (
    *_SIZES,
    # gRPC's own back-off grows to two minutes, long after a restarted peer is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
)
