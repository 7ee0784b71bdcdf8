"""The admin API's streams: what matches a filter at the start, and then each change."""

from collections.abc import Callable

from kvrelay.v1 import admin_pb2 as pb
from kvrelay_controlplane.base.effects import (
    Effect,
    InstanceChanged,
    TransferChanged,
    TransferFinished,
)
from kvrelay_controlplane.shell.bounded_outbox import BoundedOutbox
from kvrelay_controlplane.shell.runtime import Runtime, now
from kvrelay_controlplane.shell.services import Context
from kvrelay_controlplane.transfers.records import FINAL_STATES, Entry, without_timelines
from kvrelay_controlplane.view import View
from kvrelay_core.frames import Envelope


def matches(view: View, wanted: pb.InstanceFilter, instance: pb.Instance) -> bool:
    return (
        wanted.id in ("", instance.id)
        and wanted.role in (0, instance.role)
        and wanted.state in (0, instance.state)
        and (wanted.model in ("", instance.model) or view.serves(instance.id, wanted.model))
    )


class Watches:
    """Serves watches. The change that takes an item out of a filter is the last one sent for it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._transfer_watchers = 0
        """While this is 0, the cluster saves the work of describing live transfers' changes."""
        runtime.cluster.watch_transfers(False)

    async def instances(self, wanted: pb.InstanceFilter, context: Context) -> None:
        view = self._runtime.cluster.view
        found = [i for i in view.instances() if matches(view, wanted, i)]
        shown = {instance.id for instance in found}

        def select(effect: Effect) -> pb.WatchInstancesResponse | None:
            if not isinstance(effect, InstanceChanged):
                return None
            instance = effect.instance
            was_shown, selected = instance.id in shown, matches(view, wanted, instance)
            shown.discard(instance.id)
            if selected and not effect.removed:
                shown.add(instance.id)
            update = pb.WatchInstancesResponse(instance=instance, removed=effect.removed)
            return update if selected or was_shown else None

        first = [pb.WatchInstancesResponse(instance=instance) for instance in found]
        await self._stream(BoundedOutbox(pb.WatchInstancesResponse), first, select, context)

    async def transfers(self, wanted: pb.TransferFilter, context: Context) -> None:
        cluster, view = self._runtime.cluster, self._runtime.cluster.view
        live = view.transfers(now(), pb.TransferFilter(live=True), view.live_transfers)
        found = [entry.record() for entry in reversed(live) if entry.matches(wanted)]
        shown = {transfer.id for transfer in found}

        def select(effect: Effect) -> pb.WatchTransfersResponse | None:
            if not isinstance(effect, TransferChanged | TransferFinished):
                return None
            transfer = without_timelines(effect.transfer)
            was_shown, selected = transfer.id in shown, Entry.of(transfer).matches(wanted)
            shown.discard(transfer.id)
            if selected and transfer.state not in FINAL_STATES:
                shown.add(transfer.id)
            return pb.WatchTransfersResponse(transfer=transfer) if selected or was_shown else None

        first = [pb.WatchTransfersResponse(transfer=transfer) for transfer in found]
        self._transfer_watchers += 1
        cluster.watch_transfers(True)
        try:
            await self._stream(BoundedOutbox(pb.WatchTransfersResponse), first, select, context)
        finally:
            self._transfer_watchers -= 1
            cluster.watch_transfers(self._transfer_watchers > 0)

    async def _stream(
        self,
        outbox: BoundedOutbox[Envelope],
        first: list[Envelope],
        select: Callable[[Effect], Envelope | None],
        context: Context,
    ) -> None:
        def observe(effect: Effect) -> None:
            if (update := select(effect)) is not None:
                outbox.post(update)

        for update in first:
            outbox.post(update)
        with self._runtime.observed_by(observe):
            # The headers tell a caller that no later change can be missed.
            await context.send_initial_metadata(())
            status = await outbox.deliver(context.write)
        context.set_code(status.code)
        context.set_details(status.details)
