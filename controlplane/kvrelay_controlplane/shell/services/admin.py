"""AdminService: the operators' API."""

import asyncio
import bisect
import itertools
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from typing import TypeVar

from grpc import StatusCode

from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1 import types_pb2 as types
from kvrelay_controlplane.base.effects import Effect, TransferFinished, TrialFinished
from kvrelay_controlplane.fleet.instance import ROLES, Decision, Hold
from kvrelay_controlplane.requests.trials import (
    InvalidTrial,
    TooManyTrials,
    TrialRefused,
    UnknownInstance,
)
from kvrelay_controlplane.shell.election import LeaderStatus
from kvrelay_controlplane.shell.runtime import Runtime, now
from kvrelay_controlplane.shell.services import Context
from kvrelay_controlplane.shell.services.adapters import AdapterCalls
from kvrelay_controlplane.shell.services.changes import OperatorChanges
from kvrelay_controlplane.shell.services.watches import Watches, matches
from kvrelay_controlplane.shell.telemetry.metrics import Metrics
from kvrelay_controlplane.transfers.records import FINAL_STATES, without_timelines
from kvrelay_core.names import word
from kvrelay_core.timing import duration

Message = TypeVar("Message")

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
MAX_BLOCKED_PAIRS = 100
_REJOIN_POLL_SECONDS = 0.05
_AFTER, _BEFORE = "after:", "before:"
_TRIAL_REFUSALS = {
    InvalidTrial: StatusCode.INVALID_ARGUMENT,
    UnknownInstance: StatusCode.NOT_FOUND,
    TooManyTrials: StatusCode.RESOURCE_EXHAUSTED,
    TrialRefused: StatusCode.FAILED_PRECONDITION,
}


class AdminService(AdapterCalls):
    """Checks each request and shapes its response. admin.proto documents the calls."""

    def __init__(
        self, runtime: Runtime, metrics: Metrics, leadership: LeaderStatus, changes: OperatorChanges
    ) -> None:
        super().__init__(runtime.cluster, changes)
        self._runtime = runtime
        self._view = runtime.cluster.view
        self._metrics = metrics
        self._leadership = leadership
        self._watches = Watches(runtime)
        self._version = version("kvrelay")
        self._started = now()

    def status(self) -> pb.GetStatusResponse:
        instances = list(self._view.gauges())
        return pb.GetStatusResponse(
            leader=self._leadership.address,
            term=self._leadership.term,
            store_problem=self._leadership.store_problem,
            version=self._version,
            uptime=duration(now() - self._started),
            instances=len(instances),
            ready_instances=sum(i.state == types.INSTANCE_STATE_READY for i in instances),
            live_transfers=self._view.live_transfers,
            queued_requests=self._view.queued_requests,
            finished_transfers=self._metrics.finished_by_state(),
            local_requests=self._metrics.local_by_reason(),
            blocked_pairs=itertools.islice(self._view.blocked_pairs(), MAX_BLOCKED_PAIRS),
            recommendations=self._view.recommendations(),
            expert_pools=self._view.expert_pools(),
            attainments=self._view.attainments(),
        )

    async def GetStatus(self, _: pb.GetStatusRequest, __: Context) -> pb.GetStatusResponse:
        return self.status()

    async def ListInstances(
        self, request: pb.ListInstancesRequest, context: Context
    ) -> pb.ListInstancesResponse:
        await _check_filter(request.filter, context)
        if request.page_token and not request.page_token.startswith(_AFTER):
            await context.abort(StatusCode.INVALID_ARGUMENT, "page_token is not from this call")
        ids, size = sorted(i.id for i in self._view.gauges()), _page_size(request.page_size)
        rest = ids[bisect.bisect(ids, request.page_token.removeprefix(_AFTER)) :]
        instances = filter(None, map(self._view.instance, rest))
        selected = (i for i in instances if matches(self._view, request.filter, i))
        found = list(itertools.islice(selected, size + 1))
        token = _AFTER + found[size - 1].id if len(found) > size else ""
        return pb.ListInstancesResponse(instances=found[:size], next_page_token=token)

    async def GetInstance(
        self, request: pb.GetInstanceRequest, context: Context
    ) -> pb.GetInstanceResponse:
        return pb.GetInstanceResponse(instance=await self._instance(request.id, context))

    async def WatchInstances(self, request: pb.WatchInstancesRequest, context: Context) -> None:
        await _check_filter(request.filter, context)
        await self._watches.instances(request.filter, context)

    async def DrainInstance(
        self, request: pb.DrainInstanceRequest, context: Context
    ) -> pb.DrainInstanceResponse:
        instance = await self._decide(request.id, context, lambda d: replace(d, hold=Hold.DRAIN))
        return pb.DrainInstanceResponse(instance=instance)

    async def ResumeInstance(
        self, request: pb.ResumeInstanceRequest, context: Context
    ) -> pb.ResumeInstanceResponse:
        instance = await self._decide(request.id, context, lambda d: replace(d, hold=Hold.NONE))
        return pb.ResumeInstanceResponse(instance=instance)

    async def EvictInstance(
        self, request: pb.EvictInstanceRequest, context: Context
    ) -> pb.EvictInstanceResponse:
        instance = await self._decide(request.id, context, lambda d: replace(d, hold=Hold.EVICT))
        return pb.EvictInstanceResponse(instance=instance)

    async def SetInstanceRole(
        self, request: pb.SetInstanceRoleRequest, context: Context
    ) -> pb.SetInstanceRoleResponse:
        if request.clear and request.role:
            await context.abort(StatusCode.INVALID_ARGUMENT, "give either role or clear, not both")
        if not request.clear and request.role not in ROLES:
            await context.abort(StatusCode.INVALID_ARGUMENT, "role must be prefill, decode or both")
        if (await self._instance(request.id, context)).role == types.ROLE_FFN:
            problem = f"{request.id} is an FFN worker, and has no engine to take another role"
            await context.abort(StatusCode.FAILED_PRECONDITION, problem)
        instance = await self._decide(request.id, context, lambda d: replace(d, role=request.role))
        return pb.SetInstanceRoleResponse(instance=instance)

    async def ListTransfers(
        self, request: pb.ListTransfersRequest, context: Context
    ) -> pb.ListTransfersResponse:
        await _check_filter(request.filter, context)
        size, before = _page_size(request.page_size), await _before(request.page_token, context)
        found = self._view.transfers(now(), request.filter, size + 1, before)
        return pb.ListTransfersResponse(
            transfers=[without_timelines(entry.record()) for entry in found[:size]],
            next_page_token=f"{_BEFORE}{found[size - 1].order}" if len(found) > size else "",
        )

    async def GetTransfer(
        self, request: pb.GetTransferRequest, context: Context
    ) -> pb.GetTransferResponse:
        return pb.GetTransferResponse(transfer=await self._transfer(request.id, context))

    async def WatchTransfers(self, request: pb.WatchTransfersRequest, context: Context) -> None:
        await _check_filter(request.filter, context)
        await self._watches.transfers(request.filter, context)

    async def CancelTransfer(
        self, request: pb.CancelTransferRequest, context: Context
    ) -> pb.CancelTransferResponse:
        transfer = await self._transfer(request.id, context)
        if transfer.state in FINAL_STATES:
            state = word(types.TransferState.DESCRIPTOR, transfer.state)
            problem = f"transfer {transfer.id} is already over: {state}"
            await context.abort(StatusCode.FAILED_PRECONDITION, problem)
        effects = self._cluster.cancel(now(), transfer.id)
        self._runtime.perform(effects)
        record = next(e.transfer for e in effects if isinstance(e, TransferFinished))
        return pb.CancelTransferResponse(transfer=without_timelines(record))

    async def ListRequests(
        self, request: pb.ListRequestsRequest, context: Context
    ) -> pb.ListRequestsResponse:
        await _check_filter(request.filter, context)
        size, before = _page_size(request.page_size), await _before(request.page_token, context)
        found = self._view.requests(now(), request.filter, size + 1, before)
        return pb.ListRequestsResponse(
            requests=list(found.values())[:size],
            next_page_token=f"{_BEFORE}{list(found)[size - 1]}" if len(found) > size else "",
        )

    async def GetRequest(
        self, request: pb.GetRequestRequest, context: Context
    ) -> pb.GetRequestResponse:
        found = self._view.request(now(), request.id)
        return pb.GetRequestResponse(request=await _found("request", request.id, found, context))

    async def RunTrial(self, request: pb.RunTrialRequest, context: Context) -> pb.RunTrialResponse:
        try:
            trial_id, effects = self._cluster.start_trial(now(), request)
        except TrialRefused as refusal:
            await context.abort(_TRIAL_REFUSALS[type(refusal)], str(refusal))
        outcomes = asyncio.Queue[pb.RunTrialResponse]()

        def observe(effect: Effect) -> None:
            if isinstance(effect, TrialFinished) and effect.trial_id == trial_id:
                outcomes.put_nowait(effect.outcome)

        with self._runtime.observed_by(observe):
            self._runtime.perform(effects)
            return await outcomes.get()

    async def GetPolicy(self, _: pb.GetPolicyRequest, __: Context) -> pb.GetPolicyResponse:
        return pb.GetPolicyResponse(policy=self._cluster.policy.to_proto())

    async def UpdatePolicy(
        self, request: pb.UpdatePolicyRequest, context: Context
    ) -> pb.UpdatePolicyResponse:
        if not request.update_mask.paths:
            await context.abort(StatusCode.INVALID_ARGUMENT, "update_mask names no field")
        await self._changes.update_policy(request, context)
        return pb.UpdatePolicyResponse(policy=self._cluster.policy.to_proto())

    async def _decide(
        self, instance_id: str, context: Context, change: Callable[[Decision], Decision]
    ) -> pb.Instance:
        """A new leader first gives an instance that it does not know the time to join again."""
        while self._cluster.is_taking_over and not self._view.instance(instance_id):
            await asyncio.sleep(_REJOIN_POLL_SECONDS)
        before = await self._instance(instance_id, context)
        await self._changes.decide(instance_id, change, context)
        return self._view.instance(instance_id) or before

    async def _instance(self, instance_id: str, context: Context) -> pb.Instance:
        return await _found("instance", instance_id, self._view.instance(instance_id), context)

    async def _transfer(self, name: str, context: Context) -> pb.Transfer:
        return await _found("transfer", name, self._view.transfer(now(), name), context)


async def _found(kind: str, name: str, found: Message | None, context: Context) -> Message:
    if not name:
        await context.abort(StatusCode.INVALID_ARGUMENT, f"the {kind}'s id is empty")
    if found is None:
        hint = ". A request that ran on one engine has none" if kind == "transfer" else ""
        await context.abort(StatusCode.NOT_FOUND, f"no {kind} has the id {name[:256]!r}{hint}")
    return found


async def _before(page_token: str, context: Context) -> float:
    prefix, order = page_token[: len(_BEFORE)], page_token[len(_BEFORE) :]
    if page_token and not (prefix == _BEFORE and order.isdecimal()):
        await context.abort(StatusCode.INVALID_ARGUMENT, "page_token is not from this call")
    return float(order or "inf")


async def _check_filter(
    wanted: pb.InstanceFilter | pb.TransferFilter | pb.RequestFilter, context: Context
) -> None:
    for field, value in wanted.ListFields():
        if field.enum_type and value not in field.enum_type.values_by_number:
            await context.abort(StatusCode.INVALID_ARGUMENT, f"{value} is not a {field.name}")


def _page_size(asked: int) -> int:
    return min(asked or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)
