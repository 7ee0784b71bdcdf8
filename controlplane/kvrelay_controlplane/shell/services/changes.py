"""Operators' changes that outlive a term: drains, evictions, roles, adapters and the policy."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from grpc import StatusCode

from kvrelay.v1.admin_pb2 import UpdatePolicyRequest
from kvrelay_controlplane.base.policy import PolicyChanges, PolicyError, changes_from_proto
from kvrelay_controlplane.controllers.adapters import Adapter
from kvrelay_controlplane.fleet.instance import Decision
from kvrelay_controlplane.shell.election import LeaderStatus
from kvrelay_controlplane.shell.runtime import Runtime, now
from kvrelay_controlplane.shell.services import Context
from kvrelay_controlplane.shell.store.base import (
    Deposed,
    InDoubt,
    StoreError,
    StoreSession,
)

log = logging.getLogger(__name__)


@dataclass(slots=True)
class OperatorChanges:
    """Writes each change to the store, and only then applies it. A failure aborts the call."""

    _runtime: Runtime
    _session: StoreSession
    _leadership: LeaderStatus
    _fixed: PolicyChanges
    """The policy fields that flags have set, and that no call may change."""
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock, init=False)

    async def decide(
        self, instance_id: str, change: Callable[[Decision], Decision], context: Context
    ) -> None:
        async def update() -> None:
            decision = change(self._runtime.cluster.decision(instance_id))
            await asyncio.to_thread(self._session.save_decision, instance_id, decision)
            self._runtime.perform(self._runtime.cluster.decide(now(), instance_id, decision))

        await self._commit(update, context)

    async def update_policy(self, request: UpdatePolicyRequest, context: Context) -> None:
        async def update() -> None:
            changes = changes_from_proto(request.policy, request.update_mask.paths)
            policy = self._runtime.cluster.policy.changed(changes)
            for name in changes.keys() & self._fixed.keys():
                if changes[name] != self._fixed[name]:
                    raise PolicyError(
                        f"{name} is set by a flag of the control plane, and the next leader would "
                        "undo a change: change the flag, or remove it"
                    )
            await asyncio.to_thread(self._session.save_policy, changes)
            log.info("an operator changed the policy: %s", changes)
            self._runtime.streams.update_linger(policy.timings)
            self._runtime.perform(self._runtime.cluster.set_policy(now(), policy))

        await self._commit(update, context)

    async def change_adapters(
        self, change: Callable[[dict[str, Adapter]], object], context: Context
    ) -> None:
        """`change` edits the adapters in place, which it is given by name."""

        async def update() -> None:
            change(adapters := self._runtime.cluster.view.adapters())
            await asyncio.to_thread(self._session.save_adapters, list(adapters.values()))
            self._runtime.perform(self._runtime.cluster.set_adapters(now(), adapters.values()))

        await self._commit(update, context)

    async def _commit(self, update: Callable[[], Awaitable[None]], context: Context) -> None:
        """Run one update at a time.

        An update runs to its end even if the caller disconnects, so that whatever has been stored
        is also in force.
        """

        async def locked() -> None:
            async with self._lock:
                await update()

        if problem := self._leadership.store_problem:
            await context.abort(StatusCode.ABORTED, f"nothing was changed: {problem}")
        try:
            await asyncio.shield(locked())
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
