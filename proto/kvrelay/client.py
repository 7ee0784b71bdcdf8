"""A synchronous client of the admin API.

    with kvrelay.client.connect("127.0.0.1:7070", token=admin_token) as cluster:
        for transfer in cluster.transfers(TransferFilter(live=True)):
            print(transfer.id, transfer.tokens_pulled)

admin.proto describes each call and message. A call that fails raises `grpc.RpcError`.
"""

import re
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from typing import Self, TypeVar

import grpc

from kvrelay.v1 import LEADER_TRAILER
from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1.admin_pb2_grpc import AdminServiceStub
from kvrelay.v1.types_pb2 import Adapter, Role

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")

_CHANNEL_OPTIONS = (
    # A long prompt's timelines can outgrow gRPC's default of 4 MiB.
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),
)
_NO_ANSWER = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
_FIRST_WAIT, _ELECTION_POLL = 1.0, 0.2
_TRIAL_SECONDS, _ADAPTER_SECONDS = 180.0, 120.0


def connect(
    address: str | Sequence[str] = "127.0.0.1:7070",
    *,
    token: str = "",
    credentials: grpc.ChannelCredentials | None = None,
    timeout: float = 10.0,
) -> "Client":
    """A client of the control plane at `address`, which its first call will dial.

    Given several addresses, it sends each call to their leader.
    `token` is the admin token and `credentials` turns on TLS. Each call has `timeout` seconds,
    apart from what it waits for. A watch fails once its control plane has been silent for so long.
    """
    addresses = [address] if isinstance(address, str) else address
    targets = [re.sub(r"(?i)^https?://(.*?)/?$", r"\1", each.strip()) for each in addresses]
    channels = [
        grpc.secure_channel(target, credentials, _CHANNEL_OPTIONS)
        if credentials
        else grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        for target in targets
    ]
    return Client(channels, token, timeout)


class Client:
    """The admin API's calls, with responses unwrapped and pages joined. `connect` makes one."""

    def __init__(
        self, channel: grpc.Channel | Sequence[grpc.Channel], token: str, timeout: float
    ) -> None:
        self._channels = channel if isinstance(channel, Sequence) else [channel]
        if not self._channels:
            raise ValueError("no control plane was named")
        self._stubs = [AdminServiceStub(each) for each in self._channels]
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._timeout = timeout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def status(self) -> pb.GetStatusResponse:
        return self._call(lambda s: s.GetStatus, pb.GetStatusRequest())

    def instances(self, which: pb.InstanceFilter | None = None) -> Iterator[pb.Instance]:
        """Every matching instance, by id. Pages are fetched as they are needed."""
        request = pb.ListInstancesRequest(filter=which)
        while True:
            page = self._call(lambda s: s.ListInstances, request)
            yield from page.instances
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def instance(self, id: str) -> pb.Instance:
        return self._call(lambda s: s.GetInstance, pb.GetInstanceRequest(id=id)).instance

    def watch_instances(
        self, which: pb.InstanceFilter | None = None, *, timeout: float | None = None
    ) -> Generator[pb.WatchInstancesResponse, None, None]:
        """The matching instances, then each change, until closed or for `timeout` seconds."""
        request = pb.WatchInstancesRequest(filter=which)
        return self._watch(lambda s: s.WatchInstances, request, timeout)

    def drain(self, id: str) -> pb.Instance:
        return self._call(lambda s: s.DrainInstance, pb.DrainInstanceRequest(id=id)).instance

    def resume(self, id: str) -> pb.Instance:
        return self._call(lambda s: s.ResumeInstance, pb.ResumeInstanceRequest(id=id)).instance

    def evict(self, id: str) -> pb.Instance:
        return self._call(lambda s: s.EvictInstance, pb.EvictInstanceRequest(id=id)).instance

    def set_role(self, id: str, role: Role.ValueType) -> pb.Instance:
        request = pb.SetInstanceRoleRequest(id=id, role=role)
        return self._call(lambda s: s.SetInstanceRole, request).instance

    def clear_role(self, id: str) -> pb.Instance:
        """Undo `set_role`."""
        request = pb.SetInstanceRoleRequest(id=id, clear=True)
        return self._call(lambda s: s.SetInstanceRole, request).instance

    def transfers(self, which: pb.TransferFilter | None = None) -> Iterator[pb.Transfer]:
        """Every matching transfer, newest first. Pages are fetched as they are needed."""
        request = pb.ListTransfersRequest(filter=which)
        while True:
            page = self._call(lambda s: s.ListTransfers, request)
            yield from page.transfers
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def transfer(self, id: str) -> pb.Transfer:
        """One transfer with its timelines, by its own id or by the client's request id."""
        return self._call(lambda s: s.GetTransfer, pb.GetTransferRequest(id=id)).transfer

    def watch_transfers(
        self, which: pb.TransferFilter | None = None, *, timeout: float | None = None
    ) -> Generator[pb.WatchTransfersResponse, None, None]:
        """The matching live transfers, then each change, until closed or for `timeout` seconds."""
        request = pb.WatchTransfersRequest(filter=which)
        return self._watch(lambda s: s.WatchTransfers, request, timeout)

    def cancel(self, id: str) -> pb.Transfer:
        return self._call(lambda s: s.CancelTransfer, pb.CancelTransferRequest(id=id)).transfer

    def requests(self, which: pb.RequestFilter | None = None) -> Iterator[pb.Request]:
        """Every matching request, newest first. Pages are fetched as they are needed."""
        request = pb.ListRequestsRequest(filter=which)
        while True:
            page = self._call(lambda s: s.ListRequests, request)
            yield from page.requests
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def request(self, id: str) -> pb.Request:
        """The newest request whose response had this x-request-id."""
        return self._call(lambda s: s.GetRequest, pb.GetRequestRequest(id=id)).request

    def adapters(self) -> list[pb.AdapterStatus]:
        return list(self._call(lambda s: s.ListAdapters, pb.ListAdaptersRequest()).adapters)

    def load_adapter(self, name: str, path: str, model: str = "") -> pb.AdapterStatus:
        """Have every engine of the model load it, and wait for those that run."""
        request = pb.LoadAdapterRequest(adapter=Adapter(name=name, path=path, model=model))
        return self._call(lambda s: s.LoadAdapter, request, _ADAPTER_SECONDS).status

    def unload_adapter(self, name: str) -> pb.AdapterStatus:
        request = pb.UnloadAdapterRequest(name=name)
        return self._call(lambda s: s.UnloadAdapter, request, _ADAPTER_SECONDS).status

    def trial(self, request: pb.RunTrialRequest) -> pb.RunTrialResponse:
        """Run one completion on the instances that `request` names, and wait for its end."""
        return self._call(lambda s: s.RunTrial, request, extra_seconds=_TRIAL_SECONDS)

    def policy(self) -> pb.Policy:
        return self._call(lambda s: s.GetPolicy, pb.GetPolicyRequest()).policy

    def update_policy(self, policy: pb.Policy, *fields: str) -> pb.Policy:
        """Take the named `fields` from `policy`, all of them or none."""
        request = pb.UpdatePolicyRequest(policy=policy)
        request.update_mask.paths.extend(fields)
        return self._call(lambda s: s.UpdatePolicy, request).policy

    def _call(
        self,
        method: "Callable[[AdminServiceStub], grpc.UnaryUnaryMultiCallable[_Request, _Response]]",
        request: _Request,
        extra_seconds: float = 0.0,
    ) -> _Response:
        deadline: float | None = None
        timeout = self._timeout + extra_seconds
        while True:
            leader = self._leader()
            try:
                return method(leader)(request, timeout=timeout, metadata=self._metadata)
            except grpc.RpcError as error:
                deadline = deadline or time.monotonic() + self._timeout
                deposed = len(self._stubs) > 1 and error.code() is grpc.StatusCode.UNAVAILABLE
                if not deposed or time.monotonic() > deadline:
                    raise
            # That leader's term has ended, and it may not know yet. Any call is safe to repeat.
            time.sleep(_ELECTION_POLL)

    def _watch(
        self,
        method: "Callable[[AdminServiceStub], grpc.UnaryStreamMultiCallable[_Request, _Response]]",
        request: _Request,
        timeout: float | None,
    ) -> Generator[_Response, None, None]:
        leader, ended = self._leader(), threading.Event()
        call = method(leader)(request, timeout=timeout, metadata=self._metadata)
        silences: list[grpc.RpcError] = []

        def notice_silence() -> None:
            """This uses calls, because a released control plane hangs up on gRPC's own pings."""
            with suppress(ValueError):  # The client has been closed.
                while not ended.wait(self._timeout / 2):
                    try:
                        leader.GetPolicy(pb.GetPolicyRequest(), self._timeout, self._metadata)
                    except grpc.RpcError as error:
                        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                            silences.append(error)
                            call.cancel()

        threading.Thread(target=notice_silence, daemon=True).start()
        try:
            yield from call
        except grpc.RpcError as error:
            raise (silences[0] if silences else error) from None
        finally:
            ended.set()
            call.cancel()

    def _leader(self) -> AdminServiceStub:
        """Find the leader afresh for each call, since a frozen one would cost a whole timeout."""
        if len(self._stubs) > 1:
            leader = self._find_leader()
            self._stubs = sorted(self._stubs, key=lambda stub: stub is not leader)
        return self._stubs[0]

    def _find_leader(self) -> AdminServiceStub:
        """Ask every control plane for its status, and return the one that leads.

        This waits for an election to end, but fails at once if every connection is refused.
        """
        deadline, wait = time.monotonic() + self._timeout, _FIRST_WAIT
        stubs = self._stubs
        while True:
            asked = [
                stub.GetStatus.future(pb.GetStatusRequest(), wait, self._metadata) for stub in stubs
            ]
            cut_off: list[tuple[int, AdminServiceStub]] = []
            errors: list[grpc.RpcError] = []
            for stub, answer in zip(stubs, asked, strict=True):
                try:
                    status = answer.result()
                except grpc.RpcError as error:
                    errors.append(error)
                    continue
                if not status.store_problem:
                    return stub
                # A leader without its store cannot know whether it has been replaced.
                cut_off.append((status.term, stub))
            if cut_off:
                return max(cut_off, key=lambda found: found[0])[1]
            errors.sort(key=lambda error: (error.code() in _NO_ANSWER, not _is_standby(error)))
            slow = any(error.code() is grpc.StatusCode.DEADLINE_EXCEEDED for error in errors)
            worth_retrying = errors[0].code() in _NO_ANSWER and (slow or _is_standby(errors[0]))
            if not worth_retrying or (left := deadline - time.monotonic() - _ELECTION_POLL) <= 0:
                raise errors[0]
            wait = min(wait * (2 if slow and not _is_standby(errors[0]) else 1), left)
            time.sleep(_ELECTION_POLL)


def _is_standby(error: grpc.RpcError) -> bool:
    return any(trailer.key == LEADER_TRAILER for trailer in error.trailing_metadata() or ())
