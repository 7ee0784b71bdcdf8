"""Takes a control plane from standing by to leading, and back.

A leader that cannot reach its store goes on leading, so an outage of etcd costs no pairing. That is
safe although another may have been elected meanwhile:

1. Each sidecar follows one leader, and leaves it for good on hearing of a later term.
2. A leader pairs only the instances that follow it.
3. The store takes a write only from the latest term.

The first sidecar that knows of a later term also tells the old leader, which then steps down.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import NoReturn

from kvrelay_controlplane.shell.runtime import now
from kvrelay_controlplane.shell.store.base import Deposed, Saved, Store, StoreError, StoreSession
from kvrelay_core.errors import SetupError
from kvrelay_core.races import first_of

log = logging.getLogger(__name__)

CAMPAIGN_SECONDS = 0.2
RENEWAL_SECONDS = 0.4
_SURE_SECONDS = 1.5
"""Less than a lease, so that until then no other can have been elected."""
_MAX_TERM = 2**63


@dataclass(slots=True)
class LeaderStatus:
    """What this control plane knows of the leadership."""

    address: str
    """Its own."""
    leads: bool = False
    leader: str = ""
    term: int = 0
    """Its own while it leads, and else 0."""
    store_problem: str = ""
    renewed: float = 0.0
    highest_heard: int = 0
    superseded: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def may_be_replaced(self) -> bool:
        return bool(self.term) and now() - self.renewed > _SURE_SECONDS

    def hear_of(self, term: int) -> None:
        """From a sidecar. If the store has gone back in time, the next term still exceeds it."""
        if self.highest_heard < term < _MAX_TERM:
            self.highest_heard = term
            if 0 < self.term < term:
                self.superseded.set()


class Election:
    def __init__(
        self,
        store: Store,
        standing: LeaderStatus,
        lead: Callable[[StoreSession, Saved], AbstractAsyncContextManager[object]],
        vet: Callable[[Saved], object],
    ) -> None:
        """`vet` raises SetupError if this control plane could not lead with what is stored."""
        self.decided = asyncio.Event()
        """Set once the first campaign is won, lost or has found no store."""
        self._store = store
        self._standing = standing
        self._lead = lead
        self._vet = vet

    async def run(self) -> NoReturn:
        """Ends only with a SetupError."""
        standing, vetted = self._standing, False
        while True:
            try:
                after = standing.highest_heard
                outcome = await asyncio.to_thread(self._store.campaign, standing.address, after)
                self._note_problem("")
                if isinstance(outcome, str):
                    if not vetted:  # Now, and not when it is needed.
                        self._vet(await asyncio.to_thread(self._store.read))
                        vetted = True
                    self._note_leader(outcome)
                else:
                    await self._hold(outcome)
            except StoreError as error:
                if isinstance(error, SetupError) and not self.decided.is_set():
                    raise
                self._note_problem(str(error))
                standing.leader = ""
            self.decided.set()
            await asyncio.sleep(CAMPAIGN_SECONDS)

    async def _hold(self, tenure: StoreSession) -> None:
        standing = self._standing
        try:
            saved = await asyncio.to_thread(tenure.load)
            standing.leads, standing.leader, standing.term = True, standing.address, tenure.term
            standing.superseded.clear()
            async with self._lead(tenure, saved):
                self.decided.set()
                if not tenure.term:  # Nobody can take its place, so there is nothing to renew.
                    await asyncio.Event().wait()
                log.info("leading in term %d", tenure.term)
                ending = await first_of(self._renew(tenure), self._be_superseded())
                log.warning("term %d is over: %s", tenure.term, ending)
        finally:
            standing.leads, standing.leader, standing.term = False, "", 0
            await asyncio.to_thread(tenure.resign)

    async def _renew(self, tenure: StoreSession) -> str:
        """Keep the tenure for as long as possible, and say what ended it."""
        while True:
            began = now()
            try:
                await asyncio.to_thread(tenure.renew)
            except Deposed as error:
                return str(error)
            except StoreError as error:
                self._note_problem(str(error))
            else:
                self._note_problem("")
                self._standing.renewed = began
            await asyncio.sleep(RENEWAL_SECONDS)

    async def _be_superseded(self) -> str:
        standing = self._standing
        if standing.highest_heard <= standing.term:
            await standing.superseded.wait()
        return f"a sidecar knows of term {standing.highest_heard}"

    def _note_leader(self, leader: str) -> None:
        if leader and leader != self._standing.leader:
            log.info("standing by: %s leads", leader)
        self._standing.leader = leader

    def _note_problem(self, problem: str) -> None:
        if problem and not self._standing.store_problem:
            log.warning("%s", problem)
        elif self._standing.store_problem and not problem:
            log.info("the store answers again")
        self._standing.store_problem = problem
