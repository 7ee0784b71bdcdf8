"""A synchronous client of the admin API.

    with kvrelay.client.connect("127.0.0.1:7070", token=admin_token) as cluster:
        for transfer in cluster.transfers(TransferFilter(live=True)):
            print(transfer.id, transfer.tokens_pulled)

admin.proto describes each call and message. A call that fails raises `grpc.RpcError`.
"""

from collections.abc import Generator, Iterator
from typing import Self, TypeVar

import grpc

from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1.admin_pb2_grpc import AdminServiceStub
from kvrelay.v1.types_pb2 import Role

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")

# A long prompt's timelines can outgrow gRPC's default of 4 MiB.
_CHANNEL_OPTIONS = (("grpc.max_receive_message_length", 64 << 20), ("grpc.enable_http_proxy", 0))


def connect(
    address: str = "127.0.0.1:7070",
    *,
    token: str = "",
    credentials: grpc.ChannelCredentials | None = None,
    timeout: float = 10.0,
) -> "Client":
    """A client of the control plane at `address`, which its first call will dial.

    `token` is the admin token and `credentials` turns on TLS. Each call but a watch has
    `timeout` seconds.
    """
    if credentials:
        return Client(grpc.secure_channel(address, credentials, _CHANNEL_OPTIONS), token, timeout)
    return Client(grpc.insecure_channel(address, _CHANNEL_OPTIONS), token, timeout)


class Client:
    """The admin API's calls, with their envelopes and pages taken off."""

    def __init__(self, channel: grpc.Channel, token: str, timeout: float) -> None:
        self._channel = channel
        self._stub = AdminServiceStub(channel)
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._timeout = timeout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def status(self) -> pb.GetStatusResponse:
        return self._call(self._stub.GetStatus, pb.GetStatusRequest())

    def instances(self, which: pb.InstanceFilter | None = None) -> Iterator[pb.Instance]:
        """Every matching instance, by id. Pages are fetched as they are needed."""
        request = pb.ListInstancesRequest(filter=which)
        while True:
            page = self._call(self._stub.ListInstances, request)
            yield from page.instances
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def instance(self, id: str) -> pb.Instance:
        return self._call(self._stub.GetInstance, pb.GetInstanceRequest(id=id)).instance

    def watch_instances(
        self, which: pb.InstanceFilter | None = None, *, timeout: float | None = None
    ) -> Generator[pb.WatchInstancesResponse, None, None]:
        """The matching instances, then each change, until closed or for `timeout` seconds."""
        request = pb.WatchInstancesRequest(filter=which)
        return self._watch(self._stub.WatchInstances, request, timeout)

    def drain(self, id: str) -> pb.Instance:
        return self._call(self._stub.DrainInstance, pb.DrainInstanceRequest(id=id)).instance

    def resume(self, id: str) -> pb.Instance:
        return self._call(self._stub.ResumeInstance, pb.ResumeInstanceRequest(id=id)).instance

    def evict(self, id: str) -> pb.Instance:
        return self._call(self._stub.EvictInstance, pb.EvictInstanceRequest(id=id)).instance

    def set_role(self, id: str, role: Role.ValueType) -> pb.Instance:
        request = pb.SetInstanceRoleRequest(id=id, role=role)
        return self._call(self._stub.SetInstanceRole, request).instance

    def clear_role(self, id: str) -> pb.Instance:
        """Undo `set_role`."""
        request = pb.SetInstanceRoleRequest(id=id, clear=True)
        return self._call(self._stub.SetInstanceRole, request).instance

    def transfers(self, which: pb.TransferFilter | None = None) -> Iterator[pb.Transfer]:
        """Every matching transfer, newest first. Pages are fetched as they are needed."""
        request = pb.ListTransfersRequest(filter=which)
        while True:
            page = self._call(self._stub.ListTransfers, request)
            yield from page.transfers
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def transfer(self, id: str) -> pb.Transfer:
        """One transfer with its timelines, by its own id or by the client's request id."""
        return self._call(self._stub.GetTransfer, pb.GetTransferRequest(id=id)).transfer

    def watch_transfers(
        self, which: pb.TransferFilter | None = None, *, timeout: float | None = None
    ) -> Generator[pb.WatchTransfersResponse, None, None]:
        """The matching live transfers, then each change, until closed or for `timeout` seconds."""
        request = pb.WatchTransfersRequest(filter=which)
        return self._watch(self._stub.WatchTransfers, request, timeout)

    def cancel(self, id: str) -> pb.Transfer:
        return self._call(self._stub.CancelTransfer, pb.CancelTransferRequest(id=id)).transfer

    def policy(self) -> pb.Policy:
        return self._call(self._stub.GetPolicy, pb.GetPolicyRequest()).policy

    def update_policy(self, policy: pb.Policy, *fields: str) -> pb.Policy:
        """Take the named `fields` from `policy`, all of them or none."""
        request = pb.UpdatePolicyRequest(policy=policy)
        request.update_mask.paths.extend(fields)
        return self._call(self._stub.UpdatePolicy, request).policy

    def _call(
        self, method: "grpc.UnaryUnaryMultiCallable[_Request, _Response]", request: _Request
    ) -> _Response:
        return method(request, timeout=self._timeout, metadata=self._metadata)

    def _watch(
        self,
        method: "grpc.UnaryStreamMultiCallable[_Request, _Response]",
        request: _Request,
        timeout: float | None,
    ) -> Generator[_Response, None, None]:
        call = method(request, timeout=timeout, metadata=self._metadata)
        try:
            yield from call
        finally:
            call.cancel()
