"""A sidecar: the real `Directory` and `RelayState`, with simulated I/O around them.

This file stands for `ControlLink`, `Membership` and `Handover`.
"""

from dataclasses import dataclass, field, replace

from kvrelay.v1 import PROTOCOL_VERSION
from kvrelay.v1 import cluster_pb2 as pb
from kvrelay.v1.connector_pb2 import Report
from kvrelay_core.timing import Timings, duration
from kvrelay_sidecar.cluster.directory import READY, SILENT, STARTING, Directory
from kvrelay_sidecar.engine.relay_state import RelayState
from tests.simulation.cache import BLOCK
from tests.simulation.engine import LEFT_TO_SINK, Engine
from tests.simulation.gateway import Request
from tests.simulation.loop import Host, require


@dataclass
class ControlState:
    joined: bool = False
    expects_successor: bool = False
    timings: Timings = field(default_factory=Timings)
    settings: pb.Settings = field(
        default_factory=lambda: pb.Settings(stall_timeout=duration(30), max_attempts=3)
    )


class Sidecar:
    """It is also the `ClusterView` of its requests."""

    shutting_down = False

    def __init__(self, world, name, role, context, released):
        """`released` names the parts that know no loans: "engine", "sidecar", both or none."""
        self.protocol = 1 if "sidecar" in released else PROTOCOL_VERSION
        self._takes_loans = "engine" not in released
        self.context, self.failing_until, self._silent = context, 0.0, False
        self.world, self.loop, self.id, self.role = world, world.loop, name, role
        self.host = Host(self.loop)
        self.control = ControlState()
        self.directory = Directory(pb.Peer(id=name, role=role), self.loop.random.random)
        self.requests = {}
        self.directory.on_engine_lost = self._engine_lost
        self.stream = self.engine = self._lost_at = self._handover = None
        self._relay = RelayState()
        self.start_engine()
        self.loop.spawn(self.host, self._keep_joined())

    def start_engine(self):
        self._silent = False
        self.engine = Engine(self.world, self.host, self.id, self._report, self._takes_loans)
        self._status_changed()

    def crash_engine(self):
        engine, self.engine = self.engine, None
        if engine:
            engine.crash()
            self._relay.connector_gone()
            self._status_changed()
            self.loop.after(self.loop.random.uniform(0.1, 3), self.host, self.start_engine)

    def hang_engine(self, noticed_after):
        """The engine takes no more steps, while its connector's heartbeats go on."""

        def if_still_there(action):
            if self.engine is engine:
                action()

        def fall_silent():
            self._silent = True
            self._status_changed()

        if (engine := self.engine) and not engine.hung:
            engine.hung = True
            restart = noticed_after + self.world.control.policy.restart_timeout
            self.loop.after(noticed_after, self.host, if_still_there, fall_silent)
            self.loop.after(restart, self.host, if_still_there, self.crash_engine)

    def status(self):
        models = [pb.Model(name="m", card_json=f'{{"max_model_len":{self.context}}}')]
        if not self.engine:
            return pb.InstanceStatus(state=STARTING, models=models)
        state = SILENT if self._silent else READY
        return pb.InstanceStatus(state=state, engine=self.engine.description, models=models)

    def send(self, message):
        if self.stream:
            self.stream.up(message)

    def receive(self, message):
        kind, control = message.WhichOneof("kind"), self.control
        body = getattr(message, kind)
        if kind == "command":
            self._command(self._relay.command(body))
        elif kind == "settings":
            control.settings, control.timings = body, Timings.from_proto(body.timing)
        elif kind == "hand_over":
            require(self.protocol > 1, "a released sidecar was told to hand over")
            self._handover = order = object()
            self._hand_over(order, self.engine.answered[-3:] if self.engine else [])
        elif kind == "directory":
            now, wait = self.host.now, control.timings.silence_timeout
            self.directory.apply(now, body, wait)
            if body.complete:
                control.joined, control.expects_successor = True, False
                self.loop.after(wait, self.host, self.directory.expire, now + wait)
                self._relay.control_joined()
                if self._relay.usage:
                    self.send(pb.JoinRequest(report=Report(usage=self._relay.usage)))
        elif request := self.requests.get(getattr(body, "request_id", None)):
            request.receive(message)

    def lose_stream(self, stream):
        if self.stream is stream:
            self.stream = None
            if self.control.joined:
                self.control.joined, self._lost_at = False, self.host.now
                self._control_lost(expects_successor=bool(self.control.settings.term))

    def _hand_over(self, order, texts):
        """Move the conversations one by one, the latest first."""
        if self._handover is not order:
            return
        if not texts:
            self.send(pb.JoinRequest(handed_over=pb.HandedOver()))
            return
        *earlier, text = texts
        text = replace(text, tokens=text.tokens // BLOCK * BLOCK + LEFT_TO_SINK)
        request = Request(self, text, streams=False)
        request.hand_over(then=lambda: self._hand_over(order, earlier))

    def _control_lost(self, expects_successor):
        self._handover = None
        self.control.expects_successor = expects_successor
        self.directory.control_lost()
        self._perform(self._relay.control_lost(expects_successor=expects_successor))
        self.directory.observe_own(self.host.now, 0, self.status())
        for request in list(self.requests.values()):
            request.control_lost()

    def _engine_lost(self, instance, cause):
        for request in list(self.requests.values()):
            request.engine_lost(instance, cause)

    def _keep_joined(self):
        control = self.control
        while True:
            if not self.stream:
                waited = control.expects_successor and self.host.now - self._lost_at
                if waited > control.timings.silence_timeout:
                    self._control_lost(expects_successor=False)
                self.stream = self.world.control.connect(self, self._registration())
            self.send(pb.JoinRequest(heartbeat=pb.Heartbeat()))
            for name in sorted(peer.id for peer in self.directory.to_probe()):
                self.loop.after(self.world.delay(), self.host, self._probe, name)
            yield 1.0

    def _probe(self, name):
        peer = self.world.sidecars[name]
        frozen_for = peer.host.frozen_until - self.loop.now
        if frozen_for <= 0:
            self.directory.observe(name, peer.status())
        elif frozen_for > (timeout := self.control.timings.silence_timeout):
            self.loop.after(timeout, self.host, self.directory.suspect, name)

    def _registration(self):
        kept_open = self.control.expects_successor
        return pb.Register(
            protocol_version=self.protocol,
            instance_id=self.id,
            sidecar_incarnation=self.id,
            role=self.role,
            last_role=self.directory.own.role,
            status=self.status(),
            requests=filter(None, (request.running() for request in self.requests.values())),
            kept_open=kept_open,
            reports=self._relay.journal.replay(self.host.now) if kept_open else (),
        )

    def _status_changed(self):
        self.send(pb.JoinRequest(status=self.status()))
        self.directory.observe_own(self.host.now, 0, self.status())

    def _report(self, report):
        holdings, is_up = report.HasField("holdings"), self.engine is not None
        effects = self._relay.report(self.host.now, report, self.control.timings, is_up=is_up)
        # The relay repeats no news, since gRPC loses none. A lossy stream needs it repeated.
        self._perform(effects or ([report] if holdings and self.world.loss else []))

    def _perform(self, effects):
        """The relay's own commands are often lost here, to leave pins to their lease's deadline."""
        for effect in effects:
            if isinstance(effect, Report) and effect.HasField("cache"):
                self._send_cache_update(pb.JoinRequest(report=effect))
            elif isinstance(effect, Report):
                self.send(pb.JoinRequest(report=effect))
            elif not (self.world.chaos and self.loop.chance(self.world.relay_loss)):
                self._command(effect)

    def _send_cache_update(self, message):
        """An update may be lost or repeated, but never arrives after the next engine's start.

        It names no incarnation, so the product does rely on gRPC's order for that.
        """
        control, engine = self.world.control, self.engine

        def deliver(stream, message):
            if self.engine is engine:
                control.receive(stream, message)

        if self.stream:
            self.stream.carry(control.host, deliver, self.stream, message)

    def _command(self, command):
        if self.engine:
            self.engine.command(command)
