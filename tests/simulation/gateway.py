"""A request: the real `Placement`, `Failover` and `InstanceWatch`, with simulated I/O around them.

This file stands for `Exchange`, `Legs` and `InstanceWatchdog`, and checks what it is told to do.
"""

from kvrelay.v1 import cluster_pb2 as pb
from kvrelay.v1.types_pb2 import ROLE_PREFILL
from kvrelay_connector.state.prompt import Prompt
from kvrelay_core.engine_config import Ticket
from kvrelay_sidecar.api.calls import InstanceLost, Unavailable
from kvrelay_sidecar.api.eligibility import Demand
from kvrelay_sidecar.cluster.directory import READY
from kvrelay_sidecar.gateway.budget import Budget, Suspected
from kvrelay_sidecar.gateway.failover import Failover, InstanceWatch
from kvrelay_sidecar.gateway.placement import Assignment, Placement, StopLeg
from tests.simulation.engine import BLOCK, Job
from tests.simulation.loop import require

OUTPUT_TOKENS = 3


class Leg:
    """An HTTP call to an engine. Unless we hang up first, `ended` gets its status or its error."""

    def __init__(self, request, instance, ticket, outputs, ended):
        self.world, self.loop, self._host = request.world, request.loop, request.sidecar.host
        self._peer, self._ended, self.open = self.world.sidecars[instance], ended, True
        loop, prompt = self.loop, request.prompt
        if self.world.chaos and loop.chance(0.03):
            prompt = Prompt(prompt.tokens, b"another chat template")
        cached = loop.random.randrange(0, prompt.tokens, BLOCK) if loop.chance(0.3) else 0
        self.job = Job(self.world.new_id(), prompt, ticket, outputs, self._respond, cached)
        if harm := request.harm(instance):
            # A sink that needs no pull computes beside its source, before any count can stop it.
            self.job.harm, self.job.cached = harm, 0
        if request.sidecar.directory.get(instance):
            loop.after(self.world.delay(), self._peer.host, self._arrive, request.prefix)
        else:
            loop.after(0, self._host, self._end, Unavailable("it has left"))

    def hang_up(self):
        if self.open:
            self.open = False
            self.loop.after(self.world.delay(), self._peer.host, self._abort)

    def _arrive(self, prefix):
        if not self.open:
            return
        if not self._peer.engine:
            self._respond(Unavailable("its engine is down"))
        elif self.job.prompt.tokens + self.job.outputs > self._peer.context:
            self._respond(400)
        elif self._peer.failing_until > self.loop.now:
            self._respond(500)
        else:
            self._peer.engine.add(self.job)
            self._peer.cache.use(prefix)

    def _abort(self):
        if self._peer.engine:
            self._peer.engine.abort(self.job)

    def _respond(self, outcome):
        self.loop.after(self.world.delay(), self._host, self._end, outcome)

    def _end(self, outcome):
        if self.open:
            self.open = False
            self._ended(outcome)


class Request:
    """It is also the `Progress` of its own stream."""

    finished, obstacle = False, ""

    def __init__(self, sidecar, prompt, prefix, streams, poison=""):
        """A `poison` of "crash" or "hang" does that to engines, and "heavy" to API servers."""
        self.sidecar, self.world, self.loop = sidecar, sidecar.world, sidecar.loop
        self.prompt, self.prefix, self._streams = prompt, prefix, streams
        self._poison, self.victims = poison, set()
        self._budget = Budget(sidecar)
        self._failover = Failover(sidecar, "m", self, self._budget)
        self._failover.demand = Demand(0, "", prompt.tokens, OUTPUT_TOKENS)
        self._failover.is_heavy = poison == "heavy"
        self._placement = self._answering = self._asked = self._deadline = None
        self._sources, self._lost, self._over = {}, [], False

    def begin(self):
        """A stream that is continued begins again, under a new id."""
        self._id, self._answered = self.world.new_id(), False
        estimate = self.prompt.tokens * 3 // 4
        request = pb.PairRequest(
            request_id=self._id, model="m", prompt_tokens=estimate, prefix=self.prefix
        )
        request.local_reason = "heavy_body" if self._poison == "heavy" else ""
        self._placement = Placement(self.sidecar, request, self._budget)
        self.sidecar.requests[self._id] = self
        self._ask()

    def end(self, answered):
        if not self._over:
            self._over = True
            self.world.outcomes["answered" if answered else "refused or left"] += 1
            self._leave_instance()
            self._answered |= answered
            self._finish_placement()

    def harm(self, instance):
        """What computing the prompt does to this instance, if anything."""

        def harm():
            self.victims.add(instance)
            self.world.harmed(self, self._poison, instance)

        return harm if self._poison else None

    def stall(self):
        """The client stops reading, so its room is given up while its stream goes on."""
        self.catch_up()
        if self._answered and self._id in self.sidecar.requests:
            self.world.outcomes["stalled"] += 1
            self._finish_placement()

    def engine_lost(self, instance, cause):
        self._perform(self._placement.engine_lost(self.sidecar.host.now, instance, cause))

    def receive(self, message):
        self._perform(self._placement.receive(self.sidecar.host.now, message))

    def control_lost(self):
        self._perform(self._placement.control_lost())

    def running(self):
        return self._placement.running(self.sidecar.host.now)

    def catch_up(self):
        if self._streams and self._answering and self._answering.job.outputs < OUTPUT_TOKENS:
            self._failover.streaming = self._answered = True

    def _after(self, delay, action, *args):
        self.loop.after(delay, self.sidecar.host, action, *args)

    def _ask(self):
        self._asked = asked = [self.sidecar.stream]
        peers = [peer for peer in self.sidecar.directory.peers() if peer.models]
        self.known = {peer.id for peer in peers if peer.role != ROLE_PREFILL}
        self.ready = {peer.id for peer in peers if peer.state == READY}
        self._after(self._placement.timeout, self._time_out, asked)
        self._perform(self._placement.ask(self._failover.to_avoid()))

    def _time_out(self, asked):
        if self._asked is asked:
            require(self.sidecar.stream in asked, "9: a request waited for a lost control plane")
            self._perform(self._placement.timed_out())

    def _finish_placement(self):
        if not self.sidecar.requests.pop(self._id, None):
            return
        blamed = self._failover.blamed
        self._perform(self._placement.finish(answered=self._answered, blamed=blamed))
        self._placement = self._asked = None
        sources, self._sources = self._sources.values(), {}
        require(not any(leg.open for leg in sources), "4: a source leg outlived its request")

    def _perform(self, effects):
        for effect in effects:
            if isinstance(effect, pb.JoinRequest):
                self.sidecar.send(effect)
            elif isinstance(effect, pb.PrefillLeg):
                self._start_source(effect)
            elif isinstance(effect, StopLeg) and effect.delay:
                self._after(effect.delay, self._sources.pop(effect.lease_id).hang_up)
            elif isinstance(effect, StopLeg):
                self._sources.pop(effect.lease_id).hang_up()
            elif isinstance(effect, Assignment):
                self._start_answering(effect)
            else:
                self._after(0, self._fail, effect)

    def _fail(self, error):
        self.loop.note(self._id, "fails:", error.status, error.message)
        self.world.outcomes["suspected"] += isinstance(error, Suspected)
        self.end(answered=False)

    def _start_source(self, leg):
        def ended(outcome):
            finished = pb.PrefillFinished(transfer_id=leg.transfer_id, lease_id=leg.lease_id)
            finished.status = outcome if isinstance(outcome, int) else 0
            effects = placement.source_finished(finished, lost=type(outcome) is InstanceLost)
            if placement is self._placement:
                self._perform(effects)

        require(leg.lease_id not in self._sources, "4: two source legs ran under one lease")
        placement = self._placement
        ticket = Ticket("prefill", leg.transfer_id, leg.lease_id, leg.read_token)
        self._sources[leg.lease_id] = Leg(self, leg.prefill, ticket, 1, ended)

    def _start_answering(self, assignment):
        def ended(outcome):
            if isinstance(outcome, InstanceLost):
                self._lose_instance(outcome)
            elif outcome != 200 and self._failover.engine_refused(decode, outcome):
                self.world.outcomes["tried another"] += 1
                self._leave_instance()
                self._lost.append(decode)
                self._ask()
            else:
                self.end(answered=outcome == 200)

        decode, directory = assignment.decode, self.sidecar.directory
        self.loop.note(self._id, "runs:", assignment)
        require(decode not in self._lost, "3: a request went back to an instance that failed it")
        require(len(self._lost) < self.world.control.policy.max_attempts, "3: too many instances")
        self.world.check_fit(self, decode, self._lost)
        self._asked, self._decode = None, decode
        ticket = Ticket("decode", assignment.transfer_id) if assignment.transfer_id else None
        self._answering = Leg(self, decode, ticket, OUTPUT_TOKENS, ended)
        self._watch = InstanceWatch(self.sidecar, lambda: self._failover.can_leave(decode))
        directory.watch(decode, self._instance_changed)
        if peer := directory.get(decode):
            self._set_deadline(self._watch.begin(peer))

    def _instance_changed(self, peer):
        self._set_deadline(self._watch.changed(peer))

    def _set_deadline(self, deadline):
        if deadline:
            self._deadline = deadline
            if deadline.delay is not None:
                self._after(deadline.delay, self._deadline_passed, deadline)

    def _deadline_passed(self, deadline):
        if self._deadline is deadline:
            self.world.outcomes["given up"] += 1
            self._lose_instance(deadline.error)

    def _leave_instance(self):
        if self._answering:
            self.catch_up()
            self._answering.hang_up()
            self._answering = self._deadline = None
            self.sidecar.directory.unwatch(self._decode, self._instance_changed)

    def _lose_instance(self, cause):
        self.loop.note(self._id, "loses", self._decode, "because", cause)
        self._leave_instance()
        self._lost.append(self._decode)
        verdict = self._failover.instance_lost(self._decode, cause)
        self.world.outcomes[verdict.kind] += 1
        if verdict.error:
            self._fail(verdict.error)
        elif self._answered:
            self._finish_placement()
            self.begin()
        else:
            self._ask()
