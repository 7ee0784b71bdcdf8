"""Takes a control plane from standby to leader, and back.

A leader that cannot reach its store goes on leading, so an outage of etcd costs no pairing. That is
safe although another may have been elected meanwhile:

1. Each sidecar follows one leader, and leaves it for good when it learns of a later term.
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
ROOM_SECONDS = 5.0
_SAFE_SECONDS = 1.5
"""How long after a renewal no other control plane can have been elected. It is less than the
duration of the leader's lease in etcd."""
_MAX_TERM = 2**63


@dataclass(slots=True)
class LeaderStatus:
    """What this control plane knows of the leadership."""

    address: str
    """This control plane's own advertised address."""
    leads: bool = False
    leader: str = ""
    """The leader's address, or "" while none is known."""
    term: int = 0
    """This control plane's term while it leads on etcd. It is 0 on a standby, and on SQLite."""
    store_problem: str = ""
    """Why the last call to the store failed, or "" if it succeeded."""
    renewed_at: float = 0.0
    """When the last successful renewal of the lease began."""
    highest_known_term: int = 0
    """The highest term that any sidecar has reported. It never decreases."""
    superseded: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when a sidecar reports a term later than `term`."""

    @property
    def may_be_replaced(self) -> bool:
        """Whether the lease has gone unrenewed for so long that another may have been elected."""
        return bool(self.term) and now() - self.renewed_at > _SAFE_SECONDS

    def note_term(self, term: int) -> None:
        """Record a term that a sidecar knows of.

        The next term will exceed it, even if the store has been restored from an older backup.
        """
        if self.highest_known_term < term < _MAX_TERM:
            self.highest_known_term = term
            if 0 < self.term < term:
                self.superseded.set()


@dataclass(slots=True)
class Election:
    """Campaigns for as long as the process runs, and enters `lead` for each term that it wins."""

    _store: Store
    _leadership: LeaderStatus
    _lead: Callable[[StoreSession, Saved], AbstractAsyncContextManager[object]]
    _validate: Callable[[Saved], object]
    """Raises SetupError if this control plane could not lead with what is stored."""
    decided: asyncio.Event = field(default_factory=asyncio.Event, init=False)
    """Set once the first campaign is won, lost or has found no store."""
    _why_full: str = field(default="", init=False)

    async def run(self) -> NoReturn:
        """Campaign and lead in turn. This ends only by cancellation or with a SetupError."""
        leadership, validated = self._leadership, False
        while True:
            try:
                after = leadership.highest_known_term
                outcome = await asyncio.to_thread(self._store.campaign, leadership.address, after)
                self._note_problem("")
                if isinstance(outcome, str):
                    # Validate the stored policy at start-up, not during a failover.
                    if not validated:
                        self._validate(await asyncio.to_thread(self._store.read))
                        validated = True
                    self._note_leader(outcome)
                else:
                    await self._serve_term(outcome)
            except StoreError as error:
                if isinstance(error, SetupError) and not self.decided.is_set():
                    raise
                self._note_problem(str(error))
                leadership.leader = ""
            self.decided.set()
            await asyncio.sleep(CAMPAIGN_SECONDS)

    async def _serve_term(self, session: StoreSession) -> None:
        leadership = self._leadership
        try:
            saved = await asyncio.to_thread(session.load)
            leadership.leads, leadership.leader = True, leadership.address
            leadership.term = session.term
            leadership.superseded.clear()
            async with self._lead(session, saved):
                self.decided.set()
                if not session.term:  # SQLite has one control plane, and no lease to renew.
                    await self._watch_room(session)
                log.info("leading in term %d", session.term)
                ending = await first_of(
                    self._renew(session), self._until_superseded(), self._watch_room(session)
                )
                log.warning("term %d is over: %s", session.term, ending)
        finally:
            leadership.leads, leadership.leader, leadership.term = False, "", 0
            await asyncio.to_thread(session.resign)

    async def _renew(self, session: StoreSession) -> str:
        """Renew the lease for as long as possible, and return the reason why the term ended."""
        while True:
            began = now()
            try:
                await asyncio.to_thread(session.renew)
            except Deposed as error:
                return str(error)
            except StoreError as error:
                self._note_problem(str(error))
            else:
                self._note_problem(self._why_full)
                self._leadership.renewed_at = began
            await asyncio.sleep(RENEWAL_SECONDS)

    async def _watch_room(self, session: StoreSession) -> NoReturn:
        """Saves are rare, so a full store would otherwise go unnoticed until one is needed."""
        while True:
            await asyncio.sleep(ROOM_SECONDS)
            before, self._why_full = self._why_full, await asyncio.to_thread(session.why_full)
            if self._why_full != before:
                self._note_problem(self._why_full)

    async def _until_superseded(self) -> str:
        leadership = self._leadership
        if leadership.highest_known_term <= leadership.term:
            await leadership.superseded.wait()
        return f"a sidecar knows of term {leadership.highest_known_term}"

    def _note_leader(self, leader: str) -> None:
        if leader and leader != self._leadership.leader:
            log.info("standing by: %s leads", leader)
        self._leadership.leader = leader

    def _note_problem(self, problem: str) -> None:
        if problem and not self._leadership.store_problem:
            log.warning("%s", problem)
        elif self._leadership.store_problem and not problem:
            log.info("the store answers again")
        self._leadership.store_problem = problem
