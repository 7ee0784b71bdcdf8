"""The real control plane's logic, behind streams that are worse than gRPC's."""

from dataclasses import replace

from kvrelay_controlplane.base.effects import (
    AttemptFailed,
    Broadcast,
    Disconnect,
    InstanceChanged,
    RequestAnswered,
    Send,
    TransferFinished,
)
from kvrelay_controlplane.cluster import Cluster
from kvrelay_controlplane.fleet.instance import Decision
from tests.simulation.loop import Host
from tests.simulation.strategy import Whim


class Stream:
    """Ordered until it breaks, except that reports and commands may be lost, repeated or late."""

    def __init__(self, control, sidecar):
        self.sidecar, self.open = sidecar, True
        self._control, self._world = control, control.world
        self._busy_until = {}

    def up(self, message):
        self.carry(self._control.host, self._control.receive, self, message)

    def down(self, message):
        self.carry(self.sidecar.host, Stream._receive, self, message)

    def carry(self, host, deliver, stream, message):
        world, loop = self._world, self._world.loop
        fickle = world.chaos and any(
            f.name in ("report", "command") for f, _ in message.ListFields()
        )
        if fickle and loop.chance(world.loss):
            return
        arrival = max(loop.now + world.delay(), self._busy_until.get(host, 0) + 1e-9)
        self._busy_until[host] = arrival
        loop.after(arrival - loop.now, host, deliver, stream, message)
        if fickle and loop.chance(world.loss):
            loop.after(loop.random.uniform(0, 6), host, deliver, stream, message)

    def close(self):
        if self.open:
            self.open = False
            loop, control = self._world.loop, self._control
            loop.after(self._world.delay(), self.sidecar.host, self.sidecar.lose_stream, self)
            loop.after(loop.random.uniform(0, 2), control.host, control.leave, self)

    def _receive(self, message):
        if self.open:
            self._world.loop.note(self.sidecar.id, "<-", message)
            self.sidecar.receive(message)


class Control:
    def __init__(self, world, policy, decisions, whimsical):
        self._whimsical = whimsical
        self.world, self.policy, self.decisions = world, policy, decisions
        self.host = Host(world.loop)
        self.streams = {}
        self.term = int(world.loop.chance(0.5))
        """0 unless a standby takes over after each crash."""
        self.start()
        world.loop.spawn(self.host, self._tick())

    def start(self):
        self.cluster = Cluster(
            self.policy, self.world.new_id, decisions=self.decisions, wall_time=abs, term=self.term
        )
        if self._whimsical:
            planner = self.cluster._planner
            planner._strategies[self.policy.strategy] = Whim(self.world.loop)
            planner.follow_policy()
        if self.term:
            self.term += 1
            self._perform(self.cluster.take_over(self.host.now))

    def crash(self):
        if self.cluster:
            self.cluster, self.streams = None, {}
            for sidecar in self.world.sidecars.values():
                if sidecar.stream:
                    sidecar.stream.close()
            gap = self.world.loop.random.uniform(0.1, 3 if self.term else 7)
            self.world.loop.after(gap, self.host, self.start)

    def hold(self, instance_id, hold):
        """An operator's decision is in the store, so it also binds a later leader."""
        decision = replace(self.decisions.get(instance_id, Decision()), hold=hold)
        self.decisions[instance_id] = decision
        if self.cluster:
            self._perform(self.cluster.decide(self.host.now, instance_id, decision))

    def connect(self, sidecar, register):
        if not self.cluster:
            return None
        stream = Stream(self, sidecar)
        stream.carry(self.host, self._join, stream, register)
        return stream

    def receive(self, stream, message):
        if stream.open and self.streams.get(stream.sidecar.id) is stream:
            self.world.loop.note(stream.sidecar.id, "->", message)
            self._perform(self.cluster.receive(self.host.now, stream.sidecar.id, message))

    def leave(self, stream):
        if self.streams.get(stream.sidecar.id) is stream:
            del self.streams[stream.sidecar.id]
            self._perform(self.cluster.leave(self.host.now, stream.sidecar.id))

    def _join(self, stream, register):
        if stream.open:
            self.streams[stream.sidecar.id] = stream
            self._perform(self.cluster.join(self.host.now, register))

    def _tick(self):
        while True:
            yield 0.25
            due = self.cluster and self.cluster.next_deadline()
            if due and due <= self.host.now:
                self._perform(self.cluster.tick(self.host.now))

    def _send(self, instance_id, message):
        if stream := self.streams.get(instance_id):
            stream.down(message)

    def _perform(self, effects):
        for effect in effects:
            match effect:
                case Send():
                    self._send(effect.instance_id, effect.message)
                case Broadcast():
                    for instance_id in effect.instance_ids:
                        self._send(instance_id, effect.message)
                case Disconnect():
                    self.streams.pop(effect.instance_id).close()
                case InstanceChanged():
                    self.world.changed(effect.instance)
                case RequestAnswered() if getattr(effect.answer, "local_reason", ""):
                    self.world.outcomes[effect.answer.local_reason] += 1
                case AttemptFailed():
                    self.world.attempt_failed(effect.attempt.failure)
                case TransferFinished():
                    self.world.finished(effect.transfer)
