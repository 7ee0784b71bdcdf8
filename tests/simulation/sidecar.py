"""A model of the sidecar: it relays for its engine, and runs the legs of its clients' requests."""

from dataclasses import dataclass, field

from kvrelay.v1 import PROTOCOL_VERSION
from kvrelay.v1 import cluster_pb2 as pb
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.connector_pb2 import Command, Renewal
from kvrelay_connector.state.prompt import Prompt
from kvrelay_core.engine_config import Ticket
from kvrelay_sidecar.engine.journal import Journal
from tests.simulation.cache import Cache
from tests.simulation.engine import BLOCK, Engine, Job
from tests.simulation.loop import Host

SILENCE_SECONDS = 4


@dataclass(eq=False)
class Request:
    id: str
    prompt: Prompt
    prefix: pb.Prefix
    avoid: list = field(default_factory=list)
    pairing: bool = False
    decode: str = ""
    lease_id: str = ""
    transfer_id: str = ""
    adoptable: pb.RunningRequest | None = None
    stop_decode: object = lambda *_: None
    stop_prefill: object = lambda *_: None


class Sidecar:
    def __init__(self, world, name, role):
        self.world, self.loop, self.id, self.role = world, world.loop, name, role
        self.host = Host(self.loop)
        self.requests = {}
        self.stream = self.engine = self._expecting = None
        self._term = 0
        self.start_engine()
        self.loop.spawn(self.host, self._keep_joined())

    def start_engine(self):
        self.cache, self._journal = Cache(self._relay), Journal()
        self.engine = Engine(self.world, self.host, self.id, self._relay)
        self._send(status=self._status())

    def crash_engine(self):
        engine, self.engine = self.engine, None
        if engine:
            engine.crash()
            self._send(status=self._status())
            self.loop.after(self.loop.random.uniform(0.1, 3), self.host, self.start_engine)

    def lose_stream(self, stream):
        """Its connector is not told, which leaves every pin to the lease's own deadline."""
        if self.stream is not stream:
            return
        self.stream = None
        if self._term and not self._expecting:
            self._expecting = stream
            self.loop.after(SILENCE_SECONDS, self.host, self._give_up, stream)
        for request in list(self.requests.values()):
            if not (self._expecting and request.adoptable):
                self._stop_prefill(request)
            if request.pairing:
                self._run_decode(request, self.id, None)

    def _give_up(self, lost):
        if self._expecting is lost:
            self._expecting = None
            for request in self.requests.values():
                self._stop_prefill(request)

    def _stop_prefill(self, request):
        request.adoptable = None
        request.stop_prefill()

    def receive(self, message):
        kind = message.WhichOneof("kind")
        body = getattr(message, kind)
        if kind == "settings":
            self._term, self._expecting = body.term, None
        elif kind == "command" and self.engine and body.HasField("resync"):
            self.cache.report(complete=True)
        elif kind == "command" and self.engine:
            self.engine.command(body)
            self._journal.forget(body.release.lease_id)
        request = self.requests.get(getattr(body, "request_id", None))
        if request is None:
            return
        if kind == "pairing" and request.pairing and body.decode not in request.avoid:
            if body.HasField("prefill"):
                self._run_prefill(request, body.prefill)
            ticket = Ticket("decode", body.prefill.transfer_id) if body.prefill.lease_id else None
            self._run_decode(request, body.decode, ticket)
        elif kind == "prefill_leg":
            self._run_prefill(request, body)
        elif kind == "refusal" or (kind == "transfer_ended" and body.fail_request):
            self.finish(request, answered=False)
        elif kind == "transfer_ended":
            request.adoptable = None
            if body.stop_prefill:
                request.stop_prefill()

    def accept(self, request):
        self.requests[request.id] = request
        self._pair(request)

    def finish(self, request, answered):
        if self.requests.pop(request.id, None):
            self.world.outcomes["answered" if answered else "refused or left"] += 1
            request.stop_decode()
            request.stop_prefill()
            self._send(
                request_finished=pb.RequestFinished(request_id=request.id, answered=answered)
            )

    def _pair(self, request):
        request.adoptable = None
        if not self.stream:
            self._run_decode(request, self.id, None)
            return
        request.pairing, request.decode = True, ""
        estimate = request.prompt.tokens * 3 // 4
        ask = pb.PairRequest(
            request_id=request.id,
            model="m",
            prompt_tokens=estimate,
            avoid=request.avoid,
            prefix=request.prefix,
        )
        self._send(pair=ask)

    def _run_decode(self, request, instance, ticket):
        def ended(answered):
            request.avoid.append(instance)
            if answered or len(request.avoid) == 3:
                self.finish(request, answered)
            else:
                self._pair(request)

        request.pairing, request.decode = False, instance
        request.stop_decode = self._leg(instance, request, ticket, 3, ended)

    def _run_prefill(self, request, leg):
        def ended(answered):
            finished = pb.PrefillFinished(
                transfer_id=leg.transfer_id, lease_id=leg.lease_id, status=200 if answered else 0
            )
            if request.adoptable:
                request.adoptable.open.prefill_finished.CopyFrom(finished)
            self._send(prefill_finished=finished)

        if leg.lease_id != request.lease_id:
            self._stop_prefill(request)
            if leg.transfer_id != request.transfer_id:
                kept = pb.OpenTransfer(lease_id=leg.lease_id, read_token=leg.read_token)
                request.adoptable = pb.RunningRequest(
                    transfer_id=leg.transfer_id, model="m", prefill=leg.prefill, open=kept
                )
            request.lease_id, request.transfer_id = leg.lease_id, leg.transfer_id
            ticket = Ticket("prefill", leg.transfer_id, leg.lease_id, leg.read_token)
            request.stop_prefill = self._leg(leg.prefill, request, ticket, 1, ended)

    def _leg(self, instance, request, ticket, outputs, ended):
        """Send a leg, and return the function that hangs up on it."""
        loop, peer, wanted = self.loop, self.world.sidecars[instance], [True]

        def on_end(answered):
            loop.after(self.world.delay(), self.host, lambda: wanted and ended(answered))

        def arrive():
            if wanted and peer.engine:
                peer.engine.add(job)
                peer.cache.use(request.prefix)
            elif wanted:
                on_end(False)

        def hang_up():
            wanted.clear()
            loop.after(
                self.world.delay(), peer.host, lambda: peer.engine and peer.engine.abort(job)
            )

        prompt = request.prompt
        if self.world.chaos and loop.chance(0.03):
            prompt = Prompt(prompt.tokens, b"another chat template")
        cached = loop.random.randrange(0, prompt.tokens, BLOCK) if loop.chance(0.3) else 0
        job = Job(self.world.new_id(), prompt, ticket, outputs, on_end, cached)
        loop.after(self.world.delay(), peer.host, arrive)
        return hang_up

    def _keep_joined(self):
        while True:
            self.stream = self.stream or self.world.control.connect(self, self._register())
            self._send(heartbeat=pb.Heartbeat())
            yield 1.0

    def _register(self):
        return pb.Register(
            protocol_version=PROTOCOL_VERSION,
            instance_id=self.id,
            sidecar_incarnation=self.id,
            role=self.role,
            status=self._status(),
            requests=map(self._running, self.requests.values()),
            kept_open=bool(self._expecting),
            reports=self._journal.replay(self.host.now) if self._expecting else (),
        )

    def _running(self, request):
        running = pb.RunningRequest(
            request_id=request.id, decode=request.decode, prompt_tokens=request.prompt.tokens
        )
        running.MergeFrom(request.adoptable or pb.RunningRequest())
        return running

    def _status(self):
        if not self.engine:
            return pb.InstanceStatus(state=types.INSTANCE_STATE_STARTING)
        return pb.InstanceStatus(
            state=types.INSTANCE_STATE_READY,
            engine=self.engine.description,
            models=[pb.Model(name="m")],
        )

    def _relay(self, report):
        self._journal.record(self.host.now, report)
        if report.HasField("holdings"):
            held = report.holdings
            held.cache_sequence = self.cache.residency.sequence
            self._journal.forget_before(self.host.now - 2 * SILENCE_SECONDS)
            if self._expecting and self.engine:
                renewal = Renewal(lease_ids=held.lease_ids, transfer_ids=held.load_progress)
                self.engine.command(Command(renewal=renewal))
        self._send(report=report)

    def _send(self, **kind):
        if self.stream:
            self.stream.up(pb.JoinRequest(**kind))
