"""The peers that a worker reads through NIXL, and the agent that it reads them with.

One agent serves all peers, so KV memory is registered once. NIXL cannot cancel a read. So when one
cannot be finished, the agent is *fenced*: it is retired in a way that keeps its reads from ever
writing again. Another agent takes its place, and the other reads carry on there. Registering tens
of gigabytes again can take longer than any read's timeout, so a thread of its own does that.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import closing, contextmanager
from dataclasses import dataclass

from kvrelay.v1.kv_pb2 import Describe, Exposure, ReaderFrame, SourceFrame
from kvrelay_connector.layout.ranges import CacheMap
from kvrelay_connector.memory.host import ON_WAIT_SECONDS, OnWait
from kvrelay_connector.transport.connection import Connection
from kvrelay_connector.transport.conversation import checked
from kvrelay_connector.transport.dialer import Dialer, Interruptible, RemoteRank
from kvrelay_connector.transport.nixl.agent import NixlError, ReadingAgent

_MAX_PARKED = 8
"""How many fenced agents keep their sockets and buffers. Beyond that the oldest is closed, which
can crash the process of a peer that still has one of its reads."""
_REGISTRATION_SECONDS = 60.0
"""How long a read waits for a new agent. The registration then goes on, for later reads."""


@dataclass(slots=True, eq=False)
class Source:
    """One rank of another engine that this worker reads from."""

    exposure: Exposure
    cache: CacheMap
    liveness: Connection
    """An idle connection, which ends when the source's process does."""
    heard: float = 0
    """When a read from it last finished."""
    fast: bool = False
    """Whether that read took hardly any waiting."""
    failures: int = 0
    """How many agents have been fenced on its account."""
    readers: int = 0
    """How many threads are using it. It is forgotten only while this is 0."""
    wanted: bool = True
    """False after a Disconnect, until the next read."""


@dataclass(frozen=True, slots=True)
class _Parked:
    """A fenced agent, kept until no peer can be about to answer it."""

    agent: ReadingAgent
    since: float
    may_answer: list[Source]

    def can_close(self) -> bool:
        return all(s.heard > self.since or s.liveness.has_ended() for s in self.may_answer)


class Sources:
    """The known sources, the current reading agent, and the fenced agents that cannot close yet."""

    def __init__(self, dialer: Dialer, new_agent: Callable[[], ReadingAgent]) -> None:
        self._dialer = dialer
        self._new_agent = new_agent
        self._lock = threading.Lock()
        self._by_peer: dict[RemoteRank, Source] = {}
        self._agent: ReadingAgent | None = None
        self._registrar = futures.ThreadPoolExecutor(1, "kvrelay-register")
        self._registration: futures.Future[ReadingAgent] | None = None
        self._parked: deque[_Parked] = deque()

    @contextmanager
    def using(
        self, peer: RemoteRank, timeout: float, interruptible: Interruptible
    ) -> Iterator[Source]:
        source = self._take(peer) or self._meet(peer, timeout, interruptible)
        try:
            yield source
        finally:
            with self._lock:
                source.readers -= 1
                if self._parked or not source.wanted:
                    self._sweep()

    def agent(self, on_wait: OnWait = lambda: None) -> ReadingAgent:
        """The current agent. If there is none, wait for one and call `on_wait` meanwhile."""
        with self._lock:
            if self._agent:
                return self._agent
            registration = self._registration or self._registrar.submit(self._register)
            self._registration = registration
        deadline = time.monotonic() + _REGISTRATION_SECONDS
        while not futures.wait([registration], ON_WAIT_SECONDS).done:
            on_wait()
            if time.monotonic() > deadline:
                raise NixlError(f"registering the KV cache takes over {_REGISTRATION_SECONDS:g} s")
        return registration.result()

    def fence(self, agent: ReadingAgent, culprit: Source) -> None:
        """Stop `agent` for good, because a read from `culprit` cannot be finished."""
        with self._lock:
            if agent is self._agent:
                self._agent = None
                culprit.failures += 1
                names = agent.fence()
                may_answer = [s for s in self._by_peer.values() if s.exposure.agent in names]
                self._parked.append(_Parked(agent, time.monotonic(), may_answer))

    def disconnect(self, incarnation: str) -> None:
        with self._lock:
            for peer, source in self._by_peer.items():
                source.wanted &= peer.incarnation != incarnation
            self._sweep()

    def close(self) -> None:
        self._registrar.shutdown()
        with self._lock:
            while self._parked:
                self._parked.pop().agent.close()
            if self._agent:
                self._agent.close()
                self._agent = None
            while self._by_peer:
                self._by_peer.popitem()[1].liveness.close()

    def _register(self) -> ReadingAgent:
        agent = None
        try:
            agent = self._new_agent()
            return agent
        finally:
            with self._lock:
                self._agent, self._registration = agent, None

    def _take(self, peer: RemoteRank) -> Source | None:
        with self._lock:
            if source := self._by_peer.get(peer):
                source.readers += 1
                source.wanted = True
            return source

    def _meet(self, peer: RemoteRank, timeout: float, interruptible: Interruptible) -> Source:
        """Ask a new source for its exposure, and count the caller among its readers."""
        liveness = self._dialer.dial(peer.address, timeout, interruptible)
        with liveness.closed_on_error():
            with interruptible(liveness.interrupt):
                liveness.send(ReaderFrame(describe=Describe(incarnation=peer.incarnation)))
                exposure = checked(liveness.receive(SourceFrame), "exposure", peer.address).exposure
            met = Source(exposure, CacheMap(exposure.cache), liveness)
        with self._lock:
            self._sweep()
            source = self._by_peer.setdefault(peer, met)
            source.readers += 1
        if source is not met:
            liveness.close()
        return source

    def _sweep(self) -> None:
        """Close the fenced agents and the sources that are no longer needed. The lock is held."""
        for parked in list(self._parked):
            if len(self._parked) > _MAX_PARKED or parked.can_close():
                self._parked.remove(parked)
                parked.agent.close()
        may_answer = {source for parked in self._parked for source in parked.may_answer}
        for peer, source in list(self._by_peer.items()):
            unused = not source.readers and source not in may_answer
            if unused and (not source.wanted or source.liveness.has_ended()):
                with closing(self._by_peer.pop(peer).liveness):
                    if self._agent:
                        self._agent.forget(source.exposure)
