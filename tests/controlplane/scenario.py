"""Drives a Cluster by hand, and writes down what it says, one line per message.

Transfers are t1, t2, ... and leases l1, l2, ... in the order in which they first come up. Commands
that belong to no transfer get no line: see `commands`.
"""

import itertools

from kvrelay.v1 import cluster_pb2 as cluster
from kvrelay.v1 import types_pb2 as types
from kvrelay_controlplane.base.effects import Broadcast, Disconnect, Send
from kvrelay_controlplane.base.policy import Policy
from kvrelay_controlplane.cluster import Cluster
from kvrelay_controlplane.fleet.instance import Decision
from kvrelay_controlplane.fleet.prefix_index import tokens_held
from kvrelay_core.names import word
from tests.controlplane import messages as m


def tokens_cached(logic, instance_id, prefix):
    """How much of a prompt the planner of a `Cluster` would expect to find on an instance."""
    index = logic.view._index
    return tokens_held(index.find(prefix.keys, prefix.end_tokens), index.bit(instance_id))


class Scenario:
    def __init__(self, *names, decisions=None, **policy):
        ids = (f"id{number}" for number in itertools.count())
        self.cluster = Cluster(Policy(**policy), lambda: next(ids), decisions=decisions)
        self.now = 0.0
        self.effects = []
        self.beating = []
        """Those that send heartbeats while time passes."""
        self.legs = {}
        """The latest prefill leg of each request."""
        self._short = {"t": {}, "l": {}}
        for name in names:
            self.join(name)

    def join(self, name, *state, **fields):
        lines = self.hear(self.cluster.join(self.now, m.register(name, *state, **fields)))
        if name not in self.beating:
            self.beating.append(name)
        return lines

    def leave(self, name):
        self.beating.remove(name)
        return self.hear(self.cluster.leave(self.now, name))

    def freeze(self, name):
        self.beating.remove(name)

    def say(self, name, *messages):
        receive = self.cluster.receive
        return [
            line
            for message in messages
            for line in self.hear(receive(self.now, name, m.envelope(message)))
        ]

    def decide(self, name, **decision):
        return self.hear(self.cluster.decide(self.now, name, Decision(**decision)))

    def wait(self, seconds):
        lines, end = [], self.now + seconds
        while self.now < end:
            due = self.cluster.next_deadline()
            self.now = end if due is None else min(end, due)
            for name in self.beating:
                lines += self.say(name, cluster.Heartbeat())
            lines += self.hear(self.cluster.tick(self.now))
        return lines

    def pair(self, request_id="r1", gateway="g", **fields):
        self.legs.pop(request_id, None)
        self.say(gateway, m.ask(request_id, **fields))
        return self.legs[request_id]

    def pulling(self, request_id="r1", **fields):
        """A transfer whose first chunk of two is announced, with blocks reserved for it."""
        leg = self.pair(request_id, **fields)
        self.say(leg.prefill, m.announced(leg, 0, 512))
        self.say(self.record(leg).decode, m.waiting(leg), m.reserved(leg))
        return leg

    def complete(self, leg):
        decode = self.record(leg).decode
        self.say(leg.prefill, m.announced(leg, 512, 1000))
        self.say(decode, m.arrived(leg, 0, 512), m.arrived(leg, 512, 1000), m.loaded(leg))
        return self.say("g", m.done(leg.request_id))

    def record(self, leg):
        return self.cluster.view.transfer(self.now, leg.transfer_id)

    def state(self, leg):
        record = self.record(leg)
        return _outcome(record.state, record.failure)

    def instance_state(self, name):
        return word(types.InstanceState.DESCRIPTOR, self.cluster.view.instance(name).state)

    def load(self):
        busy = (i for i in self.cluster.view.instances() if i.active_requests)
        return {instance.id: instance.active_requests for instance in busy}

    def sent(self, kind, to):
        sends = (e for e in self.effects if isinstance(e, Send) and e.instance_id == to)
        return [getattr(send.message, kind) for send in sends if send.message.HasField(kind)]

    def hear(self, effects):
        lines = []
        for effect in self._delivered(effects):
            self.effects.append(effect)
            if isinstance(effect, Disconnect):
                lines.append(f"{effect.instance_id}: disconnect")
            elif isinstance(effect, Send) and (line := self._line(effect.message)):
                lines.append(f"{effect.instance_id}: {line}")
        return lines

    def commands(self, kind, to):
        return [getattr(c, kind) for c in self.sent("command", to) if c.HasField(kind)]

    def _delivered(self, effects):
        """As the shell does it: a message reaches only those who have a stream."""
        members = {each.id for each in self.cluster.view.gauges()}
        for effect in effects:
            if isinstance(effect, Broadcast):
                yield from (Send(to, effect.message) for to in effect.instance_ids if to in members)
            elif not isinstance(effect, Send) or effect.instance_id in members:
                yield effect

    def _line(self, message):
        kind = message.WhichOneof("kind")
        body = getattr(message, kind)
        match kind:
            case "pairing" if body.local_reason:
                return f"{body.request_id} on {body.decode} alone ({body.local_reason})"
            case "pairing":
                legs = ", ".join(map(self._leg, [*body.earlier_legs, body.prefill]))
                return f"{body.request_id} on {body.decode}, {legs}"
            case "hand_over":
                return "hand over"
            case "prefill_leg":
                return f"{body.request_id} again, {self._leg(body)}"
            case "refusal":
                reason = word(cluster.RefusalReason.DESCRIPTOR, body.reason)
                return f"{body.request_id} refused ({reason})"
            case "transfer_ended":
                line = f"{self._name('t', body.transfer_id)} {_outcome(body.state, body.failure)}"
                return line + ", stop prefill" * body.stop_prefill + ", fail" * body.fail_request
            case "command":
                return self._command(body)
        return None

    def _command(self, command):
        match command.WhichOneof("kind"):
            case "release":
                return f"release {self._name('l', command.release.lease_id)}"
            case "abandon":
                return f"abandon {self._name('t', command.abandon.transfer_id)}"
            case "renewal":
                names = [self._name("l", lease) for lease in command.renewal.lease_ids]
                names += [self._name("t", load) for load in command.renewal.transfer_ids]
                return f"renew {' '.join(names)}"
            case "pull_order":
                order = command.pull_order
                chunks = " ".join(f"{c.start_token}-{c.end_token}" for c in order.chunks)
                lease = self._name("l", order.lease_id)
                return f"pull {chunks} of {lease}, attempt {order.attempt}"
        return None

    def _leg(self, leg):
        self.legs[leg.request_id] = leg
        transfer, lease = self._name("t", leg.transfer_id), self._name("l", leg.lease_id)
        return f"{transfer} {'lent by' if leg.cached_only else 'from'} {leg.prefill} under {lease}"

    def _name(self, kind, real_id):
        if not real_id.startswith("id"):
            return real_id
        names = self._short[kind]
        return names.setdefault(real_id, f"{kind}{len(names) + 1}")


def _outcome(state, failure):
    reason = f" ({word(types.FailureReason.DESCRIPTOR, failure.reason)})" * bool(failure.reason)
    return word(types.TransferState.DESCRIPTOR, state) + reason
