"""One seeded run: a small cluster, some requests, some faults, and the invariants throughout."""

import itertools
from collections import Counter
from functools import partial

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import Prefix
from kvrelay_connector.state.prompt import Prompt
from kvrelay_controlplane.base.policy import Policy
from kvrelay_controlplane.fleet.instance import Decision
from kvrelay_core.names import word
from tests.controlplane.scenario import tokens_cached
from tests.simulation.cache import FAMILIES, KEYS, prefix_of
from tests.simulation.control import Control
from tests.simulation.engine import BLOCK, LAYERS, POOL
from tests.simulation.gateway import OUTPUT_TOKENS, Request
from tests.simulation.loop import Loop, require
from tests.simulation.sidecar import Sidecar

CLIENTS = 12
CHAOS_SECONDS = 12
# Every request may spend every attempt's deadlines in turn. Past this, something hangs.
HANG_SECONDS = 400
# A lease's duration, and the longest that a freeze, a late renewal and a step can add.
RELEASE_SECONDS = 5 + 8 + 6 + 2
# The waits between Resyncs double, for as long as faults have kept them from being answered.
RESYNC_SECONDS = 40

P, D, BOTH = types.ROLE_PREFILL, types.ROLE_DECODE, types.ROLE_BOTH
OVERLAPS = [types.OVERLAP_LAYER, types.OVERLAP_LAYER, types.OVERLAP_CHUNK, types.OVERLAP_NONE]
FAULTS = ["engine", "engine", "stream", "freeze", "control", "control", "pause", "hang", "fail"]
POISONS = ["crash", "crash", "hang", "heavy"]
SHORT_CONTEXT, CONTEXT = 12, 32
SHAPES = [[P, D], [P, P, D], [P, D, D], [P, P, D, D], [BOTH, BOTH], [P, BOTH, D], [P, D, D, D]]


class World:
    layers = LAYERS

    def __init__(self, seed, show=None):
        self.loop = loop = Loop(seed, show)
        self._ids = itertools.count()
        self.chaos, self.is_orderly = True, False
        self.loss = loop.random.choice([0, 0.01, 0.05])
        self.relay_loss = loop.random.choice([0.3, 1])
        self.outcomes = Counter()
        self.admitted, self.recomputed, self._completed = set(), set(), set()
        self._ended, self._idle_since = {}, None
        policy = Policy(
            overlap=loop.random.choice(OVERLAPS),
            on_failure=admin.ON_FAILURE_FAIL if loop.chance(0.1) else admin.ON_FAILURE_RECOMPUTE,
            min_remote_tokens=loop.random.choice([0, 0, 4]),
            queue_timeout=10,
            stall_timeout=3,
            max_queued=6,
            step_timeout=6,
            restart_timeout=6,
            instance_failure_threshold=2,
            instance_probe_interval=2,
            rebalance=loop.chance(0.5),
            rebalance_interval=1,
        )
        shape = loop.random.choice(SHAPES)
        self.control = Control(self, policy, decisions={"i1": Decision(role=shape[1])})
        self.sidecars, self._roles = {}, {}
        for n, role in enumerate(shape):
            context = SHORT_CONTEXT if n == len(shape) - 1 and loop.chance(0.2) else CONTEXT
            self.sidecars[f"i{n}"] = Sidecar(self, f"i{n}", role, context)
        poison = loop.random.choice(POISONS) if loop.chance(0.25) else ""
        for n in range(CLIENTS):
            client = self._client(poison if n == 0 else "")
            loop.spawn(None, client, loop.random.uniform(1, CHAOS_SECONDS - 1))
        # News of a lost engine must get through for a request's budget to hold.
        self.is_orderly = bool(poison) and loop.chance(0.7)
        if self.is_orderly:
            self.loss = 0
        for _ in range(0 if self.is_orderly else loop.random.randrange(4)):
            loop.after(loop.random.uniform(1, CHAOS_SECONDS), None, self._fault)

    def new_id(self):
        return f"x{next(self._ids)}"

    def delay(self):
        slow = self.chaos and not self.is_orderly and self.loop.chance(0.02)
        return self.loop.random.uniform(0, 1.5 if slow else 0.02)

    def run(self):
        while self.chaos or not self._at_rest():
            self.loop.step()
            self.chaos = self.loop.now < CHAOS_SECONDS
            self._check()
        return self.outcomes

    def finished(self, transfer):
        state = word(types.TransferState.DESCRIPTOR, transfer.state)
        self.outcomes[state] += 1
        self.outcomes["retried"] += len(transfer.attempts) > 1
        if state == "completed" and "earlier leader" in transfer.attempts[0].choice:
            self.outcomes["handed over"] += 1
        self._ended[transfer.id] = self.loop.now
        require(len(transfer.attempts) <= self.control.policy.max_attempts, "3: too many attempts")
        if state == "completed":
            self._completed.add((transfer.id, transfer.decode))
        else:
            require(transfer.failure.reason, "7: a transfer fell short and gives no reason")

    def harmed(self, request, poison, instance):
        self.loop.note("poison:", poison, instance)
        sidecar, policy = self.sidecars[instance], self.control.policy
        most = 1 if poison == "heavy" else policy.max_lost_engines
        require(not self.is_orderly or len(request.victims) <= most, "8: a request's harm spread")
        if poison == "crash":
            sidecar.crash_engine()
        else:
            sidecar.hang_engine(policy.step_timeout if poison == "hang" else policy.silence_timeout)

    def check_fit(self, request, instance, failed):
        """The instance's context must hold the request, if its gateway knows of one that would."""
        needed = request.prompt.tokens + OUTPUT_TOKENS
        fit = {name for name in request.ready if self.sidecars[name].context >= needed}
        if instance in request.known and fit - {*failed}:
            require(self.sidecars[instance].context >= needed, "8: a leg went where it cannot fit")

    def changed(self, instance):
        self.outcomes["rested"] += instance.resting
        was, self._roles[instance.id] = self._roles.get(instance.id), instance.role
        if decision := self.control.decisions.get(instance.id):
            require(instance.role == decision.role, "an operator's role was overridden")
        if instance.role != was and instance.role_source == admin.ROLE_SOURCE_REBALANCING:
            self.outcomes["rebalanced"] += 1
            ready = types.INSTANCE_STATE_READY
            left = {i.role for i in self.control.cluster.view.instances() if i.state == ready}
            require(self.control.policy.rebalance, "a role changed without rebalancing")
            # A sidecar that missed its last move rejoins in the role before it, which is no move.
            sidecar = self.sidecars[instance.id]
            restored = not sidecar.control.joined and instance.role == sidecar.directory.own.role
            require(restored or left & {was, BOTH}, "rebalancing took a role's last instance")

    def _client(self, poison):
        loop = self.loop
        gateway = loop.random.choice(list(self.sidecars.values()))
        name = self.new_id()
        tokens = loop.random.randint(BLOCK + 1 if poison else 1, 24)
        prefix = prefix_of(loop.random.randrange(FAMILIES), tokens)
        request = Request(gateway, Prompt(tokens, name.encode()), prefix, loop.chance(0.5), poison)
        loop.after(0, gateway.host, request.begin)
        if loop.chance(0.2):
            yield loop.random.uniform(0, 2)
            loop.after(0, gateway.host, request.end, False)
        elif loop.chance(0.3):
            yield loop.random.uniform(0, 2)
            loop.after(0, gateway.host, request.stall)

    def _fault(self):
        loop = self.loop
        sidecar = loop.random.choice(list(self.sidecars.values()))
        fault = loop.random.choice(FAULTS)
        loop.note("fault:", fault, sidecar.id)
        if fault == "engine":
            sidecar.crash_engine()
        elif fault == "hang":
            sidecar.hang_engine(self.control.policy.step_timeout)
        elif fault == "fail":
            sidecar.failing_until = loop.now + loop.random.uniform(2, 10)
        elif fault == "stream" and sidecar.stream:
            sidecar.stream.close()
        elif fault == "control":
            self.control.crash()
        elif fault in ("freeze", "pause"):
            host = sidecar.host if fault == "freeze" else self.control.host
            if not host.frozen_until:
                host.frozen_until = loop.now + loop.random.uniform(1, 8)

    def _engines(self):
        return [sidecar.engine for sidecar in self.sidecars.values() if sidecar.engine]

    def _check(self):
        require(self.loop.now < HANG_SECONDS, "3: a request, a pin or a count never ended")
        require(not self.recomputed & self._completed, "7: a fallback was recorded as completed")
        for engine in self._engines():
            held = sum(len(job.blocks) for job in engine.jobs.values())
            pinned = engine.transfers.leases.pinned_blocks
            require(engine.pool.references.total() == held + pinned, "4: a block leaked")
            for lease in engine.transfers.leases._by_id.values():
                ended = self._ended.get(lease.ticket.transfer_id, self.loop.now)
                late = lease.pins and self.loop.now - ended > RELEASE_SECONDS and not engine.hung
                require(not late, "4: pins outlived their transfer")

    def _at_rest(self):
        cluster, sidecars = self.control.cluster, self.sidecars.values()
        if not cluster or any(s.requests or not s.engine or s.engine.hung for s in sidecars):
            return False
        if self.outcomes["answered"] + self.outcomes["refused or left"] < CLIENTS:
            return False
        if any(s.host.frozen_until > self.loop.now - 1 for s in sidecars):
            return False  # A request may be waiting to be accepted there.
        if any(e.jobs or e.transfers.busy or e.pool.free() < POOL for e in self._engines()):
            return False
        idle = [
            instance.state == types.INSTANCE_STATE_READY
            and not (instance.active_requests or instance.pinned_blocks)
            for instance in cluster.view.instances()
        ]
        if sum(idle) < len(sidecars) or cluster.view.live_transfers:
            return False
        wrong = next((s.id for s in sidecars if self._believed(s.id) != s.cache.held.keys()), None)
        self._idle_since = self._idle_since or self.loop.now
        late = self.loop.now - self._idle_since > RESYNC_SECONDS
        require(not (wrong and late), f"the index never learnt what {wrong} holds")
        return not wrong

    def _believed(self, name):
        held = partial(tokens_cached, self.control.cluster)
        return {key for key in KEYS if held(name, Prefix(keys=[key], end_tokens=[1]))}
