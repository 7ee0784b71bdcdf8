"""Authenticates gRPC calls from the engine's processes and from its other nodes."""

from typing import Any

import grpc

from kvrelay_core.credentials import Token


async def require(token: Token, context: grpc.aio.ServicerContext[Any, Any]) -> None:
    """Abort the call unless it carries the cluster token."""
    authorization = dict(context.invocation_metadata() or ()).get("authorization", "")
    if not token.admits_bearer(str(authorization)):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing cluster token")
