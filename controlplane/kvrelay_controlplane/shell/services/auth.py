"""Which credential opens which gRPC service."""

from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import grpc

from kvrelay_controlplane.shell.services import Context
from kvrelay_core.credentials import ADMIN_TOKEN, CLUSTER_TOKEN, Token

_HEALTH = "/grpc.health.v1.Health/"
_CLUSTER = "/kvrelay.v1.ClusterService/"


class AuthInterceptor(grpc.aio.ServerInterceptor):
    """Checks each call's bearer token.

    Health checks need none, and ClusterService needs the cluster token. Everything else, reflection
    included, needs the admin token.
    """

    def __init__(self, cluster_token: Token, admin_token: Token) -> None:
        self._cluster_token = cluster_token
        self._admin_token = admin_token

    async def intercept_service(
        self,
        continuation: Callable[
            [grpc.HandlerCallDetails], Awaitable["grpc.RpcMethodHandler[Any, Any] | None"]
        ],
        call: grpc.HandlerCallDetails,
    ) -> "grpc.RpcMethodHandler[Any, Any] | None":
        if call.method.startswith(_CLUSTER):
            token, needed = self._cluster_token, f"the cluster token ({CLUSTER_TOKEN})"
        else:
            token, needed = self._admin_token, f"the admin token ({ADMIN_TOKEN})"
        offered = str(dict(call.invocation_metadata).get("authorization", ""))
        if call.method.startswith(_HEALTH) or token.admits_bearer(offered):
            return await continuation(call)

        async def refuse(_: object, context: Context) -> NoReturn:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{needed} is missing or wrong")

        # A streaming handler fits a call of any shape, and reads none of its messages.
        return grpc.stream_stream_rpc_method_handler(refuse)
