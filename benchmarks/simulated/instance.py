"""A simulated engine with what its connector and sidecar would tell the control plane."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass

from benchmarks.agent_trace import BLOCK
from benchmarks.simulated.clock import now
from benchmarks.simulated.engine import Cache, Engine
from benchmarks.simulated.product import IS_RELEASED
from benchmarks.simulated.traffic import Prompt
from kvrelay.v1 import types_pb2 as types

_TOPOLOGY = types.Topology(block_size=BLOCK, tp_size=1, stage_layers=[1], layers=[0], formats=[{}])
_POOLS_REMEMBERED = 4


@dataclass
class Conversation:
    prompt: Prompt
    keys: list
    finished: float


class Instance(Engine):
    def __init__(self, name, role, capacity, send):
        """`send` takes the fields of a `JoinRequest`."""
        super().__init__(Cache(capacity, self._drop_keys))
        self._keys, self._evicted = defaultdict(set), []
        self._sequence, self._last_holdings = 0, None
        self.name, self.role, self.send = name, role, send
        self.legs = 0
        self.draining = asyncio.Event()
        self._conversations = {}
        """By the last extent of the prompt, the oldest first."""
        self.description = types.Engine(
            incarnation=name,
            block_size=BLOCK,
            total_blocks=capacity // BLOCK,
            transports=["tcp"],
            topology=_TOPOLOGY,
            **({} if IS_RELEASED else {"features": [types.FEATURE_LOANS]}),
        )

    @property
    def status(self):
        state = "DRAINING" if self.draining.is_set() else "READY"
        models = [{"name": "m"}]
        return {"state": f"INSTANCE_STATE_{state}", "engine": self.description, "models": models}

    def joined(self):
        """The control plane has accepted its registration."""

    def report(self, **kind):
        self.send(report=kind)

    def report_cache(self, stored=()):
        evicted, self._evicted = self._evicted, []
        if stored or evicted:
            self._update(stored=stored, evicted=evicted)

    def resync(self):
        held, self._evicted = [key for keys in self._keys.values() for key in keys], []
        self._update(complete=True, stored=held)

    def _update(self, **update):
        self._sequence += 1
        self.report(cache=update | {"sequence": self._sequence})

    def beat(self):
        self.report_cache()
        cache = self.cache
        usage = {"free_blocks": max(0, cache.capacity - cache.held_tokens) // BLOCK}
        holdings = {"usage": usage, "cache_sequence": self._sequence}
        if holdings != self._last_holdings:  # Otherwise a sidecar passes nothing on.
            idle = {} if IS_RELEASED else {"idle_seconds": cache.idle_seconds()}
            self.report(holdings=holdings | idle)
            self._last_holdings = holdings
        self.send(heartbeat={"active_legs": self.legs})

    def hold_keys(self, keys):
        """As in the connector, a key is held for as long as the KV in which it ends is cached."""
        stored = []
        for _, key, extent in keys:
            if key not in self._keys[extent]:
                self._keys[extent].add(key)
                stored.append(key)
        self.report_cache(stored)

    def _drop_keys(self, extents):
        for extent in extents:
            self._evicted += self._keys.pop(extent, ())

    def forget_earlier_turns(self, prompt):
        for extent in self._conversations.keys() & prompt.extents:
            del self._conversations[extent]

    def remember(self, prompt, keys):
        """As `Conversations` does in the connector."""
        known = self._conversations
        for last in prompt.up_to(prompt.tokens)[-1:]:
            known.pop(last, None)
            known[last] = Conversation(prompt, keys, now())
        room = _POOLS_REMEMBERED * self.cache.capacity
        while sum(it.prompt.tokens + it.prompt.output for it in known.values()) > room:
            del known[next(iter(known))]

    def take_latest_conversation(self):
        return self._conversations.popitem()[1] if self._conversations else None
