"""Simulated prefill engines, and two ways to send them prompts: in turn, or by the real policy."""

import heapq
import itertools
from collections import OrderedDict, deque

from benchmarks.prefix_hits.trace import BLOCK
from kvrelay.v1 import PROTOCOL_VERSION
from kvrelay.v1 import cluster_pb2 as cluster
from kvrelay.v1 import types_pb2 as types
from kvrelay_controlplane.base.effects import Send
from kvrelay_controlplane.base.policy import Policy
from kvrelay_controlplane.cluster import Cluster
from kvrelay_sidecar.api.prefixes import piece_ends

ENGINES, BLOCKS, TOKENS_PER_SECOND, STEP_TOKENS = 8, 2000, 7000, 8192
TOPOLOGY = types.Topology(block_size=BLOCK, tp_size=1, stage_layers=[1], layers=[0], formats=[{}])


class Cache:
    """Evicts as vLLM does: the least recently used prompt first, from its end."""

    def __init__(self, capacity):
        self._capacity, self._blocks = capacity, OrderedDict()

    def use(self, prompt):
        """Cache a prompt. Return how many of its blocks were there, and those that made room."""
        found = sum(1 for _ in itertools.takewhile(self._blocks.__contains__, prompt.blocks))
        for block in reversed(prompt.blocks):
            self._blocks[block] = self._blocks.pop(block, None)
        surplus = range(len(self._blocks) - self._capacity)
        evicted = [self._blocks.popitem(last=False)[0] for _ in surplus]
        return found, evicted


class Engine:
    """Computes one prompt at a time, in the order of arrival."""

    def __init__(self, name):
        self.name, self.cache, self.queue = name, Cache(BLOCKS), deque()
        self.found = self.computed = self.requests = 0


class Fleet:
    """Sends prompts to the engines in round-robin order. Subclasses override the hooks."""

    def __init__(self):
        self.engines = {f"p{n}": Engine(f"p{n}") for n in range(ENGINES)}
        self.now, self.first_tokens = 0.0, []
        self._events, self._order = [], itertools.count()
        self._rotation = itertools.cycle(self.engines.values())

    def replay(self, prompts):
        for prompt in prompts:
            self.at(prompt.time, self.route, prompt)
        while self._events:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        if len(self.first_tokens) != len(prompts):
            raise RuntimeError(f"only {len(self.first_tokens)} of {len(prompts)} were answered")
        return self

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def route(self, prompt):
        self.submit(next(self._rotation), prompt)

    def submit(self, engine, prompt):
        engine.queue.append(prompt)
        if len(engine.queue) == 1:
            self._begin(engine)

    def cached(self, engine, prompt, evicted):
        """A hook for when a prompt's blocks have entered the cache."""

    def announce(self, engine, prompt, start, end, step_tokens):
        """A hook for the beginning of a step."""

    def deliver(self, prompt, start, end, seconds):
        """A hook for the end of a step."""

    def _begin(self, engine):
        prompt = engine.queue[0]
        found, evicted = engine.cache.use(prompt)
        hit = min(found * BLOCK, prompt.tokens - 1)
        engine.found += found
        engine.computed += prompt.tokens - hit
        engine.requests += 1
        self.cached(engine, prompt, evicted)
        self._step(engine, prompt, 0, hit)

    def _step(self, engine, prompt, start, done):
        end = min(prompt.tokens, done + STEP_TOKENS)
        self.announce(engine, prompt, start, end, end - done)
        seconds = (end - done) / TOKENS_PER_SECOND
        self.at(self.now + seconds, self._end_step, engine, prompt, start, end, seconds)

    def _end_step(self, engine, prompt, start, end, seconds):
        self.deliver(prompt, start, end, seconds)
        if end < prompt.tokens:
            self._step(engine, prompt, end, end)
            return
        self.first_tokens.append(self.now - prompt.time)
        engine.queue.popleft()
        if engine.queue:
            self._begin(engine)


class PairedFleet(Fleet):
    """Asks the real control plane, which knows only what sidecars and connectors would tell it.

    One decode instance with room for everything takes each transfer as soon as it is computed.
    """

    def __init__(self, **policy):
        super().__init__()
        ids = map(str, itertools.count())
        policy = Policy(min_remote_tokens=0, queue_timeout=86_400, history_size=0, **policy)
        self._cluster = Cluster(policy, lambda: next(ids))
        self._cluster.watch_transfers(False)
        self._asking, self._legs, self._ids = {}, {}, ids
        self._keys = {name: {} for name in self.engines}
        self._sequences = {name: itertools.count(1) for name in self.engines}
        self._join("d", types.ROLE_DECODE, 10**9)
        for name in self.engines:
            self._join(name, types.ROLE_PREFILL, BLOCKS)

    def replay(self, prompts):
        self.at(0.0, self._send_heartbeats)
        return super().replay(prompts)

    def route(self, prompt):
        request_id, (keys, ends) = next(self._ids), _prefix(prompt)
        self._asking[request_id] = prompt
        ask = {"request_id": request_id, "model": "m", "prompt_tokens": prompt.tokens}
        self._send("d", pair=ask | {"prefix": {"keys": keys, "end_tokens": ends}})

    def cached(self, engine, prompt, evicted):
        by_block, stored = self._keys[engine.name], []
        for key, end in zip(*_prefix(prompt), strict=True):
            known = by_block.setdefault(prompt.blocks[(end - 1) // BLOCK], set())
            if key not in known:
                known.add(key)
                stored.append(key)
        gone = [key for block in evicted for key in by_block.pop(block, ())]
        self._update(engine.name, stored=stored, evicted=gone)

    def announce(self, engine, prompt, start, end, step_tokens):
        announced = {
            "lease_id": self._legs[prompt].lease_id,
            "prompt_tokens": prompt.tokens,
            "chunk": {"start_token": start, "end_token": end},
            "step_tokens": step_tokens,
        }
        self._send(engine.name, report={"chunk_announced": announced})

    def deliver(self, prompt, start, end, seconds):
        leg, times = self._legs[prompt], [1000 * seconds]
        timeline = types.ChunkTimeline(
            start_token=start, end_token=end, layer_computed_ms=times, layer_pulled_ms=times
        )
        load = {"transfer_id": leg.transfer_id}
        self._send("d", report={"chunk_arrived": load | {"attempt": 1, "timeline": timeline}})
        if end == prompt.tokens:
            self._send("d", report={"load_finished": load | {"tokens_pulled": end}})
            self._send("d", request_finished={"request_id": leg.request_id, "answered": True})

    def _join(self, name, role, blocks):
        engine = types.Engine(
            incarnation=name,
            block_size=BLOCK,
            total_blocks=blocks,
            transports=["tcp"],
            topology=TOPOLOGY,
        )
        register = cluster.Register(
            protocol_version=PROTOCOL_VERSION,
            instance_id=name,
            sidecar_incarnation=name,
            role=role,
            status={"state": "INSTANCE_STATE_READY", "engine": engine, "models": [{"name": "m"}]},
        )
        self._perform(self._cluster.join(self.now, register))

    def _send_heartbeats(self):
        for name in ("d", *self.engines):
            self._send(name, heartbeat={})
        self._perform(self._cluster.tick(self.now))
        if self._events:
            self.at(
                self.now + self._cluster.policy.timings.heartbeat_interval, self._send_heartbeats
            )

    def _update(self, name, **update):
        self._send(name, report={"cache": update | {"sequence": next(self._sequences[name])}})

    def _send(self, name, **kind):
        self._perform(self._cluster.receive(self.now, name, cluster.JoinRequest(**kind)))

    def _perform(self, effects):
        for send in (effect for effect in effects if isinstance(effect, Send)):
            name, message = send.instance_id, send.message
            if message.HasField("pairing"):
                leg = message.pairing.prefill
                self._legs[prompt := self._asking.pop(leg.request_id)] = leg
                self._send("d", report={"load_waiting": {"transfer_id": leg.transfer_id}})
                self.at(self.now, self.submit, self.engines[leg.prefill], prompt)
            elif name in self.engines and message.command.HasField("resync"):
                held = [key for keys in self._keys[name].values() for key in keys]
                self._update(name, complete=True, stored=held)


def _prefix(prompt):
    """The prompt's keys, cut where a gateway would. A trace tells prompts apart only by block."""
    ends = list(piece_ends(prompt.tokens))
    return [hash((prompt.blocks[(end - 1) // BLOCK], end)) % 2**63 for end in ends], ends
