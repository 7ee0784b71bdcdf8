"""One seeded run: a small cluster, some requests, some faults, and the invariants throughout.

Deadlines would end a circular wait, and so hide it. Some runs are therefore *calm*: they have no
fault, but bursts of long prompts on pools that hold little more than one. There, no transfer may
fail but by a miss, and every request must be answered. Only where gateways underestimate prompts
may a loan also be given up, in order to break a circle. An engine may always decline a stripe.
"""

import itertools
from collections import Counter
from functools import partial

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import Prefix
from kvrelay_controlplane.base.policy import Policy
from kvrelay_controlplane.fleet.instance import Decision, Hold
from kvrelay_core.names import word
from tests.controlplane.scenario import tokens_cached
from tests.simulation.cache import BLOCK, KEYS, PIECES, Text
from tests.simulation.control import Control
from tests.simulation.engine import LAYERS
from tests.simulation.gateway import LONG_STREAM_STEPS, OUTPUT_TOKENS, Request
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
CALM_SHAPES = [[D, D], [D, D], [D, D], [D, D, D], [BOTH, BOTH], [P, D], [P, D, D], [P, BOTH, D]]
STRIPING_SHAPES = [[P, P, D], [P, P, D], [P, P, P, D], [P, P, D, D], [BOTH, BOTH, BOTH]]
RELEASED = [(), (), ("engine",), ("sidecar",), ("engine", "sidecar")]
HARMLESS = (types.FAILURE_REASON_NOT_CACHED, types.FAILURE_REASON_REQUEST_ENDED)


class World:
    layers = LAYERS

    def __init__(self, seed, show=None):
        self.loop = loop = Loop(seed, show)
        self._ids = itertools.count()
        self.is_calm = calm = loop.chance(0.25)
        self.chaos, self.is_orderly = not calm, False
        self.pool_size = loop.random.choice([7, 8, 8, 10]) if calm else 12
        self.loss = 0 if calm else loop.random.choice([0, 0.01, 0.05])
        self.relay_loss = loop.random.choice([0.3, 1])
        self.outcomes = Counter()
        self.admitted, self.recomputed, self._completed = set(), set(), set()
        self._ended, self._idle_since = {}, None
        self._lenders, self._drained = {}, ""
        # With few keys, the index knows only the start of what a lender will pin.
        self._keyed = loop.random.choice([2, PIECES] if calm else [3, PIECES, PIECES])
        self.has_objectives = loop.chance(0.25)
        self.has_stripes = loop.chance(0.25)
        self.stripe_tokens = loop.random.choice([BLOCK, 2 * BLOCK])
        policy = Policy(
            max_stripes=loop.random.choice([2, 2, 3]) if self.has_stripes else 1,
            min_stripe_gain=0,
            first_token_objective=self.has_objectives
            and not calm
            and loop.random.choice([0, 3.5, 4.5]),
            token_gap_objective=self.has_objectives * 0.15,
            overlap=loop.random.choice(OVERLAPS),
            on_failure=admin.ON_FAILURE_FAIL if loop.chance(0.1) else admin.ON_FAILURE_RECOMPUTE,
            min_remote_tokens=loop.random.choice([0, 0, 4]),
            queue_timeout=100 if calm else 10,
            stall_timeout=3,
            max_queued=CLIENTS if calm else 6,
            step_timeout=6,
            restart_timeout=6,
            instance_failure_threshold=2,
            instance_probe_interval=2,
            rebalance=not calm and loop.chance(0.5),
            rebalance_interval=1,
        )
        shapes = STRIPING_SHAPES if self.has_stripes else CALM_SHAPES if calm else SHAPES
        shape = loop.random.choice(shapes)
        self._pinned_role = shape[1]
        # With low estimates, instances of both roles can wait for each other without any loan.
        self._underestimates = not calm or (BOTH not in shape and loop.chance(0.5))
        self.control = Control(self, policy, {"i1": Decision(role=shape[1])}, loop.chance(0.6))
        self.sidecars, self._roles, is_mixed = {}, {}, loop.chance(0.2)
        for n, role in enumerate(shape):
            is_short = n == len(shape) - 1 and not calm and loop.chance(0.2)
            context = SHORT_CONTEXT if is_short else CONTEXT
            released = loop.random.choice(RELEASED) if is_mixed else ()
            self.sidecars[f"i{n}"] = Sidecar(self, f"i{n}", role, context, released)
        poison = loop.random.choice(POISONS) if not calm and loop.chance(0.3) else ""
        burst = loop.random.choice([2, 2, 3])
        for n in range(CLIENTS):
            family, start = n % 3, loop.random.uniform(1, CHAOS_SECONDS - 1)
            if calm:
                # Two conversations come twice, each time at once, so that their loans can cross.
                family = n % 2 + n // (2 * burst) * 2
                start = 2 + n // burst * 2.5 + loop.random.uniform(0, 0.02)
            elif self.has_objectives:  # Only a queue leads to tails and refusals.
                start = 3 + n // 4 * 3 + loop.random.uniform(0, 0.2)
            loop.spawn(None, self._client(family, poison if n == 0 else ""), start)
        # News of a lost engine must get through for a request's budget to hold.
        self.is_orderly = bool(poison) and loop.chance(0.7)
        if self.is_orderly:
            self.loss = 0
        for _ in range(0 if self.is_orderly or calm else loop.random.randrange(4)):
            loop.after(loop.random.uniform(1, CHAOS_SECONDS), None, self._fault)

    def new_id(self):
        return f"x{next(self._ids)}"

    def estimate(self, tokens):
        """A gateway's count of a prompt."""
        return tokens * 3 // 4 if self._underestimates else tokens

    def delay(self):
        slow = self.chaos and not self.is_orderly and self.loop.chance(0.02)
        return self.loop.random.uniform(0, 1.5 if slow else 0.02)

    def run(self):
        while self.loop.now < CHAOS_SECONDS or not self._at_rest():
            self.loop.step()
            self.chaos = self.loop.now < CHAOS_SECONDS and not self.is_calm
            self._check()
        self.outcomes["calm runs"] += self.is_calm
        return self.outcomes

    def attempt_failed(self, failure):
        gave_way = self._underestimates and "too many pins" in failure.detail
        self.outcomes["circle broken"] += gave_way
        declined = "declined its stripe" in failure.detail
        self.outcomes["stripe declined"] += declined
        harmless = not self.is_calm or failure.reason in HARMLESS or gave_way or declined
        require(harmless, f"6: with no fault, a transfer waited in vain: {failure.detail}")

    def request_failed(self, error):
        """A client's request has ended with the gateway's own error."""
        require(not self.is_calm, f"6: with no fault, a request failed: {error.message}")

    def finished(self, transfer):
        state = word(types.TransferState.DESCRIPTOR, transfer.state)
        self.outcomes[state] += 1
        if transfer.cached_only:
            self._loan_finished(transfer, state)
        elif transfer.HasField("stripe"):
            if state == "completed" and transfer.stripe.index + 1 == transfer.stripe.count:
                self.outcomes["striped" if len(transfer.attempts) == 1 else "unstriped"] += 1
        elif state == "completed" and transfer.tokens_pulled:
            lender = self._lenders.get(transfer.previous_id)
            self.outcomes["lender, P, D"] += lender not in (None, transfer.decode)
            self.outcomes["head and tail"] += transfer.end_token < transfer.prompt_tokens
            self.outcomes["D, P, D"] += lender == transfer.decode
        self.outcomes["retried"] += len(transfer.attempts) > 1
        if state == "completed" and "earlier leader" in transfer.attempts[0].choice:
            self.outcomes["handed over"] += 1
        self._ended[transfer.id] = self.loop.now
        require(len(transfer.attempts) <= self.control.policy.max_attempts, "3: too many attempts")
        if state == "completed":
            self._completed.add((transfer.id, transfer.decode))
        else:
            require(transfer.failure.reason, "7: a transfer fell short and gives no reason")

    def _loan_finished(self, loan, state):
        require(len(loan.attempts) == 1, "3: a loan was tried again")
        missed = loan.failure.reason == types.FAILURE_REASON_NOT_CACHED
        self.outcomes["loan missed" if missed else f"loan {state}"] += 1
        if state == "completed" and loan.tokens_pulled:
            self._lenders[loan.id] = loan.prefill

    def answered_after(self, transfer_id):
        self.outcomes["lender, D"] += transfer_id in self._lenders

    def harmed(self, request, poison, instance):
        self.loop.note("poison:", poison, instance)
        sidecar, policy = self.sidecars[instance], self.control.policy
        most = 1 if poison == "heavy" else max(policy.max_lost_engines, policy.max_stripes)
        require(not self.is_orderly or len(request.victims) <= most, "8: a request's harm spread")
        if poison == "crash":
            sidecar.crash_engine()
        else:
            sidecar.hang_engine(policy.step_timeout if poison == "hang" else policy.silence_timeout)

    def check_fit(self, request, instance, failed):
        """The instance's context must hold the request, if its gateway knows of one that would."""
        needed = request.text.tokens + min(request.outputs, OUTPUT_TOKENS)
        fit = {name for name in request.ready if self.sidecars[name].context >= needed}
        if instance in request.known and fit - {*failed}:
            require(self.sidecars[instance].context >= needed, "8: a leg went where it cannot fit")

    def changed(self, instance):
        self.outcomes["rested"] += instance.resting
        was, self._roles[instance.id] = self._roles.get(instance.id), instance.role
        if instance.id == "i1":
            require(instance.role == self._pinned_role, "an operator's role was overridden")
        if instance.state == types.INSTANCE_STATE_DRAINED and instance.id == self._drained:
            self._drained = ""
            self.outcomes["drained"] += 1
        if instance.role != was and instance.role_source == admin.ROLE_SOURCE_REBALANCING:
            self.outcomes["rebalanced"] += 1
            ready = types.INSTANCE_STATE_READY
            left = {i.role for i in self.control.cluster.view.instances() if i.state == ready}
            require(self.control.policy.rebalance, "a role changed without rebalancing")
            # A sidecar that missed its last move rejoins in the role before it, which is no move.
            sidecar = self.sidecars[instance.id]
            restored = not sidecar.control.joined and instance.role == sidecar.directory.own.role
            require(restored or left & {was, BOTH}, "rebalancing took a role's last instance")

    def _client(self, family, poison):
        loop = self.loop
        gateway = loop.random.choice(list(self.sidecars.values()))
        tokens = loop.random.randint(BLOCK + 1 if poison else 1, 24)
        if self.is_calm or (not poison and loop.chance(0.3 + self.has_objectives)):
            tokens = loop.random.randint(17, 24)
        text = Text(family, tokens, self._keyed)
        streams = loop.chance(0.5)
        request = Request(gateway, Text("poison", tokens) if poison else text, streams, poison)
        loop.after(0, gateway.host, request.begin)
        if not poison and loop.chance(0.02 if self.is_calm else 0.15):
            yield loop.random.uniform(0, 0.05)
            for engine in self._engines():
                engine.pool.reset()
        elif streams and not poison and loop.chance(0.15):
            request.outputs = LONG_STREAM_STEPS
            yield from self._drain_under(request)
        elif not self.is_calm and loop.chance(0.2):
            yield loop.random.uniform(0, 2)
            loop.after(0, gateway.host, request.end, False)
        elif not self.is_calm and loop.chance(0.3):
            yield loop.random.uniform(0, 2)
            loop.after(0, gateway.host, request.stall)

    def _drain_under(self, request):
        """Drain the instance that streams the answer, and resume it once that is done."""
        loop, control = self.loop, self.control
        while not (name := request.streaming_on()) and loop.now < CHAOS_SECONDS:
            yield 0.1
        if not name or any(decision.hold is Hold.DRAIN for decision in control.decisions.values()):
            return
        self._drained, patience = name, loop.now + (60 if self.is_calm else 5)
        loop.after(0, control.host, control.hold, name, Hold.DRAIN)
        while self._drained and loop.now < patience:
            yield 0.5
        require(not (self.is_calm and self._drained), "3: with no fault, a drain never ended")
        loop.after(0, control.host, control.hold, name, Hold.NONE)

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
            held += len(engine.unconfirmed.blocks) if engine.unconfirmed else 0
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
        if any(e.jobs or e.transfers.busy or e.pool.references.total() for e in self._engines()):
            return False
        idle = [
            instance.state == types.INSTANCE_STATE_READY
            and not (instance.active_requests or instance.pinned_blocks)
            for instance in cluster.view.instances()
        ]
        if sum(idle) < len(sidecars) or cluster.view.live_transfers:
            return False
        wrong = next((s.id for s in sidecars if self._believed(s.id) != s.engine.keys), None)
        self._idle_since = self._idle_since or self.loop.now
        late = self.loop.now - self._idle_since > RESYNC_SECONDS
        require(not (wrong and late), f"the index never learnt what {wrong} holds")
        return not wrong

    def _believed(self, name):
        held = partial(tokens_cached, self.control.cluster)
        return {key for key in KEYS if held(name, Prefix(keys=[key], end_tokens=[1]))}
