"""The gRPC services, and who may call them."""

from typing import Any

import grpc

Context = grpc.aio.ServicerContext[Any, Any]
