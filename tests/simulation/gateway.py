"""A request: the real `Placement`, `Failover` and `InstanceWatch`, with simulated I/O around them.

This file stands for `Exchange`, `Legs` and `InstanceWatchdog`, and checks what it is told to do.
"""

from dataclasses import replace

from kvrelay.v1 import cluster_pb2 as pb
from kvrelay.v1.types_pb2 import ROLE_PREFILL
from kvrelay_core.engine_config import Ticket
from kvrelay_sidecar.api.calls import InstanceLost, Unavailable
from kvrelay_sidecar.api.eligibility import Demand
from kvrelay_sidecar.cluster.directory import DRAINING, READY
from kvrelay_sidecar.gateway.budget import Budget, Suspected
from kvrelay_sidecar.gateway.failover import Failover
from kvrelay_sidecar.gateway.instance_watch import InstanceWatch
from kvrelay_sidecar.gateway.placement import Assignment, Placement, StopLeg, ticket_of
from tests.simulation.engine import Job
from tests.simulation.loop import require

OUTPUT_TOKENS = 3
LONG_STREAM_STEPS = 12
"""A stream whose instance is drained takes this many steps, so that it has time to move."""


def _legs_of(pairing):
    return *pairing.earlier_legs, pairing.prefill


class Leg:
    """An HTTP call to an engine. Unless we hang up first, `ended` gets its status or its error."""

    def __init__(self, request, instance, ticket, outputs, ended):
        self.world, self.loop, self._host = request.world, request.loop, request.sidecar.host
        self._peer, self._ended, self.open = self.world.sidecars[instance], ended, True
        loop, text = self.loop, request.text
        self.outputs = outputs
        if self.world.chaos and loop.chance(0.03):
            text = replace(text, family=(text.family, "in another chat template"), keyed=0)
        self.job = Job(self.world.new_id(), text, ticket, outputs, self._respond)
        if not (ticket and ticket.cached_only):
            self.job.harm = request.harm(instance)
        if request.sidecar.directory.get(instance):
            loop.after(self.world.delay(), self._peer.host, self._arrive)
        else:
            loop.after(0, self._host, self._end, Unavailable("it has left"))

    def hang_up(self):
        if self.open:
            self.open = False
            self.loop.after(self.world.delay(), self._peer.host, self._abort)

    def _arrive(self):
        if not self.open:
            return
        if not self._peer.engine:
            self._respond(Unavailable("its engine is down"))
        elif self.job.text.tokens + min(self.outputs, OUTPUT_TOKENS) > self._peer.context:
            self._respond(400)
        elif self._peer.failing_until > self.loop.now:
            self._respond(500)
        else:
            self._peer.engine.add(self.job)

    def _abort(self):
        if self._peer.engine:
            self._peer.engine.abort(self.job)

    def _respond(self, outcome):
        self.loop.after(self.world.delay(), self._host, self._end, outcome)

    def _end(self, outcome):
        if self.open:
            self.open = False
            self._ended(outcome)


class _Parked:
    """The placement that a stream is moving from, which still gets the control plane's messages."""

    def __init__(self, request, request_id, placement, decode):
        self.id, self.placement, self.decode = request_id, placement, decode
        self.sources, request._sources = request._sources, {}
        self._sidecar = request.sidecar
        self._sidecar.requests[request_id] = self

    def receive(self, message):
        self.perform(self.placement.receive(self._sidecar.host.now, message))

    def engine_lost(self, instance, cause):
        pass

    def control_lost(self):
        self.perform(self.placement.control_lost())

    def running(self):
        return self.placement.running(self._sidecar.host.now)

    def perform(self, effects):
        for effect in effects:
            if isinstance(effect, pb.JoinRequest):
                self._sidecar.send(effect)
            # Its prompt has been answered, so a retry that is ordered late is not run.
            elif isinstance(effect, StopLeg) and effect.lease_id in self.sources:
                self.sources.pop(effect.lease_id).hang_up()


class Request:
    """It is also the `Progress` of its own stream.

    A stream that drains its instance moves as in `Exchange`: its old placement keeps the instance
    from being drained until the new one has given a token, and takes the stream back if none comes.
    """

    finished, obstacle = False, ""

    def __init__(self, sidecar, text, streams, poison=""):
        """A `poison` of "crash" or "hang" does that to engines, and "heavy" to API servers."""
        self.sidecar, self.world, self.loop = sidecar, sidecar.world, sidecar.loop
        self.text, self._streams, self.outputs = text, streams, OUTPUT_TOKENS
        self._move = self._moving_from = self._handed_over = None
        self._stays_on, self._loans = "", set()
        self._poison, self.victims = poison, set()
        self._budget = Budget(sidecar)
        self._failover = Failover(sidecar, "m", self, self._budget)
        self._failover.demand = Demand(0, "", text.tokens, OUTPUT_TOKENS)
        self._failover.is_heavy = poison == "heavy"
        self._placement = self._answering = self._asked = self._deadline = None
        self._sources, self._lost, self._over = {}, [], False

    def begin(self, move=None):
        """A stream that is continued or moved begins again, under a new id."""
        self._id, self._answered, self._move = self.world.new_id(), False, move
        estimate = self.world.estimate
        request = pb.PairRequest(
            request_id=self._id,
            model="m",
            prompt_tokens=estimate(self.text.tokens),
            prefix=self.text.prefix(estimate),
            move=move,
        )
        request.local_reason = "heavy_body" if self._poison == "heavy" else ""
        self._placement = Placement(self.sidecar, request, self._budget)
        self.sidecar.requests[self._id] = self
        self._ask()

    def hand_over(self, then):
        """Run as one conversation of the sidecar's handover, for which no client waits."""
        self._handed_over, self.outputs = then, 1
        self.begin(pb.Move(holder=self.sidecar.id))

    def end(self, answered):
        if self._over:
            return
        self._over = True
        self._leave_instance()
        self._answered |= answered
        self._finish_placement()
        self._end_move("stream moved" if self._answered else "stream left")
        if self._handed_over:
            self.world.outcomes["conversation moved" if answered else "conversation stayed"] += 1
            self._handed_over()
        else:
            self.world.outcomes["answered" if answered else "refused or left"] += 1

    def streaming_on(self):
        self.catch_up()
        return self._decode if self._answering and self._answered else ""

    def harm(self, instance):
        """What computing the prompt does to this instance, if anything."""

        def harm():
            self.victims.add(instance)
            self.world.harmed(self, self._poison, instance)

        return harm if self._poison else None

    def stall(self):
        """The client stops reading, so its room is given up while its stream goes on."""
        self.catch_up()
        if self._answered and self._id in self.sidecar.requests and not self._moving_from:
            self.world.outcomes["stalled"] += 1
            self._finish_placement()

    def engine_lost(self, instance, cause):
        self._perform(self._placement.engine_lost(self.sidecar.host.now, instance, cause))

    def receive(self, message):
        borrows = any(leg.cached_only for leg in _legs_of(message.pairing))
        require(self.sidecar.protocol > 1 or not borrows, "a released gateway got a chain")
        self._loans.update(leg.transfer_id for leg in _legs_of(message.pairing) if leg.cached_only)
        ended = message.transfer_ended
        is_fatal = ended.fail_request and ended.transfer_id in self._loans
        require(self._handed_over or not is_fatal, "5: a loan failed a client's request")
        self._perform(self._placement.receive(self.sidecar.host.now, message))

    def control_lost(self):
        self._perform(self._placement.control_lost())

    def running(self):
        return self._placement.running(self.sidecar.host.now)

    def catch_up(self):
        if self._streams and self._answering and self._answering.job.outputs < self.outputs:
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
        if self._moving_from and not self.streaming_on():
            self._go_back()
            return
        if not self._handed_over:
            self.world.request_failed(error)
        self.end(answered=False)

    def _follow_stream(self, leg):
        """Act on the stream's tokens, which its gateway sees a little later than its engine."""
        while self._answering is leg:
            if decode := self.streaming_on():
                self._end_move("stream moved")
                if leg.job.outputs and self._should_move(decode):
                    self._leave_instance()
                    self._moving_from = _Parked(self, self._id, self._placement, decode)
                    self.begin(pb.Move(holder=decode, has_client=True))
            yield 0.1

    def _should_move(self, decode):
        peer = self.sidecar.directory.get(decode)
        drains = peer and peer.state == DRAINING and decode != self._stays_on
        has_room = self._id in self.sidecar.requests and self.sidecar.protocol > 1
        return drains and has_room and self._failover.can_move(decode)

    def _end_move(self, outcome):
        if parked := self._moving_from:
            self._moving_from = None
            self.world.outcomes[outcome] += 1
            del self.sidecar.requests[parked.id]
            parked.perform(parked.placement.finish(answered=True))

    def _go_back(self):
        parked, self._moving_from = self._moving_from, None
        self.world.outcomes["stream stayed"] += 1
        self._leave_instance()
        self._finish_placement()
        self._id, self._placement, self._sources = parked.id, parked.placement, parked.sources
        self._stays_on, self._answered, self._move = parked.decode, True, None
        self.sidecar.requests[self._id] = self
        self._send_answering_leg(Assignment(parked.decode))

    def _start_source(self, leg):
        def ended(outcome):
            finished = pb.PrefillFinished(transfer_id=leg.transfer_id, lease_id=leg.lease_id)
            finished.status = outcome if isinstance(outcome, int) else 0
            effects = placement.source_finished(finished, lost=type(outcome) is InstanceLost)
            if placement is self._placement:
                self._perform(effects)

        require(leg.lease_id not in self._sources, "4: two source legs ran under one lease")
        placement = self._placement
        self._sources[leg.lease_id] = Leg(self, leg.prefill, ticket_of(leg), 1, ended)

    def _start_answering(self, assignment):
        decode = assignment.decode
        require(decode not in self._lost, "3: a request went back to an instance that failed it")
        require(len(self._lost) < self.world.control.policy.max_attempts, "3: too many instances")
        require(assignment.transfer_id or not self._move, "a move was planned without a loan")
        self.world.check_fit(self, decode, self._lost)
        self._send_answering_leg(assignment)

    def _send_answering_leg(self, assignment):
        def ended(outcome):
            if isinstance(outcome, InstanceLost):
                self._lose_instance(outcome)
            elif outcome != 200 and self._failover.engine_refused(decode, outcome):
                self.world.outcomes["tried another"] += 1
                self._leave_instance()
                self._lost.append(decode)
                self._try_again()
            elif outcome != 200 and self._moving_from:
                self._go_back()
            else:
                self.world.answered_after(assignment.transfer_id)
                self.end(answered=outcome == 200)

        decode, directory = assignment.decode, self.sidecar.directory
        self.loop.note(self._id, "runs:", assignment)
        self._asked, self._decode = None, decode
        ticket = Ticket("decode", assignment.transfer_id) if assignment.transfer_id else None
        self._answering = Leg(self, decode, ticket, self.outputs, ended)
        if self._streams:
            self.loop.spawn(self.sidecar.host, self._follow_stream(self._answering))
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
        else:
            self._try_again()

    def _try_again(self):
        if self._answered:
            self._end_move("stream moved")
            self._finish_placement()
            self.begin()
        else:
            self._ask()
