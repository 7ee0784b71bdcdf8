"""The admin API's calls about adapters."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from grpc import StatusCode

from kvrelay.v1 import admin_pb2 as pb
from kvrelay_controlplane.cluster import Cluster
from kvrelay_controlplane.controllers.adapters import Adapter, InvalidAdapter
from kvrelay_controlplane.shell.runtime import now
from kvrelay_controlplane.shell.services import Context
from kvrelay_controlplane.shell.services.changes import OperatorChanges

log = logging.getLogger(__name__)

_WAIT_SECONDS, _POLL_SECONDS = 120.0, 0.05


@dataclass(slots=True)
class AdapterCalls:
    """The part of `AdminService` that lists, loads and unloads adapters."""

    _cluster: Cluster
    _changes: OperatorChanges

    async def ListAdapters(self, _: pb.ListAdaptersRequest, __: Context) -> pb.ListAdaptersResponse:
        view = self._cluster.view
        return pb.ListAdaptersResponse(adapters=map(view.adapter_status, view.adapters().values()))

    async def LoadAdapter(
        self, request: pb.LoadAdapterRequest, context: Context
    ) -> pb.LoadAdapterResponse:
        try:
            adapter = self._cluster.new_adapter(request.adapter)
        except InvalidAdapter as error:
            await context.abort(StatusCode.INVALID_ARGUMENT, str(error))
        before = self._cluster.view.adapters().get(name := adapter.name)

        def undo(adapters: dict[str, Adapter]) -> None:
            if adapters.get(name) == adapter:
                del adapters[name]
                adapters.update({name: before} if before else {})

        await self._changes.change_adapters(lambda its: its.update({name: adapter}), context)
        status = await self._until(adapter, lambda status: not status.loading)
        if status.failed and not (status.loaded or status.loading):
            await self._changes.change_adapters(undo, context)
            instance, problem = min(status.failed.items())
            detail = f"no engine could load {name}, so nothing was changed. {instance}: {problem}"
            await context.abort(StatusCode.FAILED_PRECONDITION, detail)
        log.info("an operator loaded the adapter %s from %s", name, adapter.path)
        return pb.LoadAdapterResponse(status=status)

    async def UnloadAdapter(
        self, request: pb.UnloadAdapterRequest, context: Context
    ) -> pb.UnloadAdapterResponse:
        if (adapter := self._cluster.view.adapters().get(request.name)) is None:
            detail = f"no adapter {request.name[:256]!r} was loaded through the admin API"
            await context.abort(StatusCode.NOT_FOUND, detail)
        await self._changes.change_adapters(lambda its: its.pop(request.name, None), context)
        log.info("an operator unloaded the adapter %s", adapter.name)
        status = await self._until(adapter, lambda status: not status.loaded)
        return pb.UnloadAdapterResponse(
            status=pb.AdapterStatus(adapter=status.adapter, loaded=status.loaded)
        )

    async def _until(
        self, adapter: Adapter, is_done: Callable[[pb.AdapterStatus], bool]
    ) -> pb.AdapterStatus:
        """The adapter's status once `is_done`, or as it is after `_WAIT_SECONDS`."""
        deadline = now() + _WAIT_SECONDS
        while True:
            status = self._cluster.view.adapter_status(adapter)
            if is_done(status) or now() >= deadline:
                return status
            await asyncio.sleep(_POLL_SECONDS)
