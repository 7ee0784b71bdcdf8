"""AdminService: the operators' API."""

import asyncio
import bisect
import itertools
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from importlib.metadata import version
from typing import Any, TypeVar

import grpc
from grpc import StatusCode

from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1 import types_pb2 as types
from kvrelay_controlplane.base.effects import (
    Effect,
    InstanceChanged,
    TransferChanged,
    TransferFinished,
    TrialFinished,
)
from kvrelay_controlplane.base.policy import PolicyChanges, PolicyError, changes_from_proto
from kvrelay_controlplane.fleet.instance import ROLES, Decision, Hold
from kvrelay_controlplane.requests.trials import (
    InvalidTrial,
    TooManyTrials,
    TrialRefused,
    UnknownInstance,
)
from kvrelay_controlplane.shell.election import LeaderStatus
from kvrelay_controlplane.shell.mailbox import Mailbox
from kvrelay_controlplane.shell.runtime import Runtime, now
from kvrelay_controlplane.shell.store.base import Deposed, InDoubt, StoreError, StoreSession
from kvrelay_controlplane.shell.telemetry.metrics import Metrics
from kvrelay_controlplane.transfers.records import FINAL_STATES, Entry, without_timelines
from kvrelay_core.frames import Envelope
from kvrelay_core.names import word
from kvrelay_core.timing import duration

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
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


class AdminService:
    def __init__(
        self,
        runtime: Runtime,
        tenure: StoreSession,
        metrics: Metrics,
        standing: LeaderStatus,
        fixed: PolicyChanges,
    ) -> None:
        """`fixed` has the policy's fields that cannot be changed."""
        self._fixed = fixed
        self._runtime = runtime
        self._cluster = runtime.cluster
        self._view = runtime.cluster.view
        self._tenure = tenure
        self._metrics = metrics
        self._standing = standing
        self._version = version("kvrelay")
        self._started = now()
        self._deciding = asyncio.Lock()
        self._transfer_watchers = 0
        self._cluster.watch_transfers(False)

    def status(self) -> pb.GetStatusResponse:
        instances = list(self._view.gauges())
        return pb.GetStatusResponse(
            leader=self._standing.address,
            term=self._tenure.term,
            store_problem=self._standing.store_problem,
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
        )

    async def GetStatus(self, _: pb.GetStatusRequest, __: Context) -> pb.GetStatusResponse:
        return self.status()

    # Instances.

    async def ListInstances(
        self, request: pb.ListInstancesRequest, context: Context
    ) -> pb.ListInstancesResponse:
        await _check_filter(request.filter, context)
        if request.page_token and not request.page_token.startswith(_AFTER):
            await context.abort(StatusCode.INVALID_ARGUMENT, "page_token is not from this call")
        ids, size = self._view.instance_ids(), _page_size(request.page_size)
        rest = ids[bisect.bisect(ids, request.page_token.removeprefix(_AFTER)) :]
        selected = (
            i for i in map(self._view.instance, rest) if i and self._selects(request.filter, i)
        )
        found = list(itertools.islice(selected, size + 1))
        token = _AFTER + found[size - 1].id if len(found) > size else ""
        return pb.ListInstancesResponse(instances=found[:size], next_page_token=token)

    async def GetInstance(
        self, request: pb.GetInstanceRequest, context: Context
    ) -> pb.GetInstanceResponse:
        return pb.GetInstanceResponse(instance=await self._instance(request.id, context))

    async def WatchInstances(self, request: pb.WatchInstancesRequest, context: Context) -> None:
        await _check_filter(request.filter, context)
        found = [i for i in self._view.instances() if self._selects(request.filter, i)]
        shown = {instance.id for instance in found}

        def select(effect: Effect) -> pb.WatchInstancesResponse | None:
            if not isinstance(effect, InstanceChanged):
                return None
            instance = effect.instance
            # The change that takes an instance out of the filter is the last to be shown.
            was_shown, selected = instance.id in shown, self._selects(request.filter, instance)
            shown.discard(instance.id)
            if selected and not effect.removed:
                shown.add(instance.id)
            update = pb.WatchInstancesResponse(instance=instance, removed=effect.removed)
            return update if selected or was_shown else None

        first = [pb.WatchInstancesResponse(instance=instance) for instance in found]
        await self._watch(Mailbox(pb.WatchInstancesResponse), first, select, context)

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

    # Transfers.

    async def ListTransfers(
        self, request: pb.ListTransfersRequest, context: Context
    ) -> pb.ListTransfersResponse:
        await _check_filter(request.filter, context)
        prefix, order = request.page_token[: len(_BEFORE)], request.page_token[len(_BEFORE) :]
        if request.page_token and not (prefix == _BEFORE and order.isdecimal()):
            await context.abort(StatusCode.INVALID_ARGUMENT, "page_token is not from this call")
        size = _page_size(request.page_size)
        found = self._view.transfers(now(), request.filter, size + 1, float(order or "inf"))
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
        live = self._view.transfers(now(), pb.TransferFilter(live=True), self._view.live_transfers)
        found = [entry.record() for entry in reversed(live) if entry.matches(request.filter)]
        shown = {transfer.id for transfer in found}

        def select(effect: Effect) -> pb.WatchTransfersResponse | None:
            if not isinstance(effect, TransferChanged | TransferFinished):
                return None
            transfer = without_timelines(effect.transfer)
            was_shown, selected = transfer.id in shown, Entry.of(transfer).matches(request.filter)
            shown.discard(transfer.id)
            if selected and transfer.state not in FINAL_STATES:
                shown.add(transfer.id)
            return pb.WatchTransfersResponse(transfer=transfer) if selected or was_shown else None

        first = [pb.WatchTransfersResponse(transfer=transfer) for transfer in found]
        self._transfer_watchers += 1
        self._cluster.watch_transfers(True)
        try:
            await self._watch(Mailbox(pb.WatchTransfersResponse), first, select, context)
        finally:
            self._transfer_watchers -= 1
            self._cluster.watch_transfers(self._transfer_watchers > 0)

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

    # Trials.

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

    # Policy.

    async def GetPolicy(self, _: pb.GetPolicyRequest, __: Context) -> pb.GetPolicyResponse:
        return pb.GetPolicyResponse(policy=self._cluster.policy.to_proto())

    async def UpdatePolicy(
        self, request: pb.UpdatePolicyRequest, context: Context
    ) -> pb.UpdatePolicyResponse:
        if not request.update_mask.paths:
            await context.abort(StatusCode.INVALID_ARGUMENT, "update_mask names no field")

        async def update() -> None:
            changes = changes_from_proto(request.policy, request.update_mask.paths)
            policy = self._cluster.policy.changed(changes)
            for name in changes.keys() & self._fixed.keys():
                if changes[name] != self._fixed[name]:
                    raise PolicyError(
                        f"{name} is set by a flag of the control plane, and the next leader would "
                        "undo a change: change the flag, or remove it"
                    )
            await asyncio.to_thread(self._tenure.save_policy, changes)
            log.info("an operator changed the policy: %s", changes)
            self._runtime.streams.pace(policy.timings)
            self._runtime.perform(self._cluster.set_policy(now(), policy))

        await self._commit(update, context)
        return pb.UpdatePolicyResponse(policy=self._cluster.policy.to_proto())

    async def _decide(
        self, instance_id: str, context: Context, change: Callable[[Decision], Decision]
    ) -> pb.Instance:
        while self._cluster.is_taking_over and not self._view.instance(instance_id):
            await asyncio.sleep(_REJOIN_POLL_SECONDS)
        before = await self._instance(instance_id, context)

        async def update() -> None:
            decision = change(self._cluster.decision(instance_id))
            await asyncio.to_thread(self._tenure.save_decision, instance_id, decision)
            self._runtime.perform(self._cluster.decide(now(), instance_id, decision))

        await self._commit(update, context)
        return self._view.instance(instance_id) or before

    async def _commit(self, update: Callable[[], Awaitable[None]], context: Context) -> None:
        """One at a time, and to the end even if the caller leaves: what is stored is in force."""

        async def in_turn() -> None:
            async with self._deciding:
                await update()

        if problem := self._standing.store_problem:
            await context.abort(StatusCode.ABORTED, f"nothing was changed: {problem}")
        try:
            await asyncio.shield(in_turn())
        except PolicyError as error:
            await context.abort(StatusCode.INVALID_ARGUMENT, str(error))
        except Deposed as error:
            await context.abort(StatusCode.UNAVAILABLE, f"it no longer leads: {error}")
        except InDoubt as error:
            log.error("%s", error)
            await context.abort(StatusCode.ABORTED, f"the change may or may not be stored: {error}")
        except StoreError as error:
            log.error("%s", error)
            await context.abort(StatusCode.INTERNAL, f"nothing was changed: {error}")

    async def _watch(
        self,
        mailbox: Mailbox[Envelope],
        first: list[Envelope],
        select: Callable[[Effect], Envelope | None],
        context: Context,
    ) -> None:
        def observe(effect: Effect) -> None:
            if (update := select(effect)) is not None:
                mailbox.post(update)

        for update in first:
            mailbox.post(update)
        with self._runtime.observed_by(observe):
            # The headers tell a caller that no later change can be missed.
            await context.send_initial_metadata(())
            status = await mailbox.deliver(context.write)
        context.set_code(status.code)
        context.set_details(status.details)

    def _selects(self, wanted: pb.InstanceFilter, instance: pb.Instance) -> bool:
        return (
            wanted.id in ("", instance.id)
            and wanted.role in (0, instance.role)
            and wanted.state in (0, instance.state)
            and (
                wanted.model in ("", instance.model) or self._view.serves(instance.id, wanted.model)
            )
        )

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


async def _check_filter(wanted: pb.InstanceFilter | pb.TransferFilter, context: Context) -> None:
    for field, value in wanted.ListFields():
        if field.enum_type and value not in field.enum_type.values_by_number:
            await context.abort(StatusCode.INVALID_ARGUMENT, f"{value} is not a {field.name}")


def _page_size(asked: int) -> int:
    return min(asked or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)
