"""Engines that the real control plane plans for, knowing only what it would in production.

Each request is carried out as gateways and connectors would: its loan, its prefill, its transfer
and its answer, with their reports. Messages take no time, and links are never congested.
"""

import asyncio
import functools
import itertools
from contextlib import ExitStack, suppress
from dataclasses import replace

from benchmarks.agent_trace import BLOCK
from benchmarks.simulated.clock import now
from benchmarks.simulated.engine import DECODE_SECONDS, Leg, Watcher
from benchmarks.simulated.fleet import RESTART_SECONDS, Fleet
from benchmarks.simulated.instance import Instance
from benchmarks.simulated.product import IS_RELEASED, PROTOCOL_VERSION, Cluster, Policy, Send
from kvrelay.v1 import cluster_pb2 as cluster
from kvrelay.v1 import types_pb2 as types

TOKEN_BYTES, BYTES_PER_SECOND = 131_072, 25e9
"""The KV of an 8B model, on a link of 200 Gbit/s."""
HANDOVER_SECONDS = 150
"""Half of a sidecar's default `--drain-timeout`."""
_GATEWAY, _HEARTBEAT_SECONDS = "gateway", 1
_LEFT_TO_SINK, _SHORTEST_KEYED_ANSWER, _FAILURES_IN_A_ROW = 2, 16, 8
_PAUSES_BEFORE_TRIES = (0, 0.1, 0.2, 0.4)


class PlannedFleet(Fleet):
    """From the second `restart_at`, if there is one, the instances restart one after another.
    With a `spare` GPU, each one's replacement is ready before it drains."""

    token_seconds = TOKEN_BYTES / BYTES_PER_SECOND
    """How long one token's KV is on the wire."""

    def __init__(self, capacity, roles, restart_at=None, spare=False, **policy):
        super().__init__()
        self._capacity, self._roles, self._restart_at = capacity, roles, restart_at
        self._spare = spare
        self._ids = ids = map(str, itertools.count())
        # No client gives up, however overloaded the fleet is. All else is the default.
        policy = Policy(queue_timeout=86_400, history_size=0, **policy)
        self._cluster = Cluster(policy, lambda: next(ids))
        self._cluster.watch_transfers(False)
        self._instances, self._asking, self._hand_over = {}, {}, {}
        self.pulled = 0

    async def run(self, prompts):
        self._join(_GATEWAY, types.ROLE_DECODE, {"state": "INSTANCE_STATE_STARTING"})
        for role in self._roles:
            self._start(role)
        async with asyncio.TaskGroup() as tasks:
            heartbeats = tasks.create_task(self._beat())
            await asyncio.gather(super().run(prompts), self._restart_all())
            heartbeats.cancel()

    # Requests.

    async def serve(self, prompt):
        keys = prompt.keys
        if prompt.repeats_answer and prompt.parent.extents and not IS_RELEASED:
            keys = sorted([*keys, prompt.parent.answer_key], key=lambda key: key[0])
        sent = now()
        if not await self._request(prompt, keys, lambda: self.first_tokens.append(now() - sent)):
            self._refused(prompt)

    def _refused(self, prompt):
        raise AssertionError("a client's request was refused")

    async def _request(self, prompt, keys, on_first_token=lambda: None, **move):
        """Return whether the request ran."""
        request_id, asked = next(self._ids), now()
        answer = self._asking[request_id] = asyncio.get_running_loop().create_future()
        prefix = {"keys": [key for _, key, _ in keys], "end_tokens": [end for end, _, _ in keys]}
        ask = {"request_id": request_id, "model": "m", "prompt_tokens": prompt.tokens}
        self._send(_GATEWAY, pair=ask | {"prefix": prefix} | ({"move": move} if move else {}))
        if not (planned := await answer):
            return False
        sources, (*source_instances, decode) = planned
        finished = {"request_id": request_id, "answered": True}
        with ExitStack() as ending:
            ending.callback(self._send, _GATEWAY, request_finished=finished)
            ending.callback(self._end_leg, decode)
            last = ending.enter_context(Leg(decode, prompt))
            last.request_id, last.asked, last.finished = request_id, asked, finished
            decode.forget_earlier_turns(prompt)
            legs = [*(Leg(instance, prompt) for instance in source_instances), last]
            await self._fill(sources, legs, keys)
            on_first_token()
            if await self._write_answer(last, keys, ending.close):
                if prompt.output >= _SHORTEST_KEYED_ANSWER and prompt.extents and not IS_RELEASED:
                    keys = [*keys, prompt.answer_key]
                    finished["answer_keys"] = [keys[-1][1]]
                    decode.hold_keys(keys[-1:])
                decode.remember(prompt, keys)
        return True

    async def _fill(self, sources, legs, keys):
        """Take a plan's chain up to the first token."""
        chain = list(zip(sources, legs, legs[1:], strict=False))
        for ticket, _, sink in chain:
            waiting = {"transfer_id": ticket.transfer_id, "prompt_tokens": sink.prompt.tokens}
            sink.engine.report(load_waiting=waiting)
        computes_itself = True
        for ticket, source, sink in chain:
            with source:
                if not IS_RELEASED and ticket.cached_only:
                    await self._lend(ticket, source, sink)
                else:
                    computes_itself = await self._prefill(ticket, source, sink, keys)
            self._end_leg(source.engine)
        await legs[-1].engine.begin_answer(legs[-1], pulled=not computes_itself)
        legs[-1].engine.hold_keys(keys)

    async def _lend(self, ticket, lender, sink):
        await asyncio.sleep(DECODE_SECONDS)
        lender.engine.computed += 1
        tokens, load = lender.prompt.tokens, {"transfer_id": ticket.transfer_id}
        lent, cached = lender.find(tokens - _LEFT_TO_SINK), sink.find(tokens - 1)
        pulled = lent - cached if lent - cached > BLOCK else 0
        if lent:
            lender.hold(lent)
            self._announce(ticket, lender, 0, lent, end_token=lent)
        else:
            failure = {"reason": types.FAILURE_REASON_NOT_CACHED}
            lender.engine.report(lease_ended={"lease_id": ticket.lease_id, "failure": failure})
        if pulled:
            sink.hold(lent)
            sink.engine.report(load_reserved=load | {"tokens_cached": cached})
            await asyncio.sleep(self.token_seconds * pulled)
            self._arrive(ticket, sink, cached, lent, 0)
        counts = {"prompt_tokens": tokens, "tokens_cached": cached, "tokens_pulled": pulled}
        sink.engine.report(load_finished=load | counts)

    async def _prefill(self, ticket, source, sink, keys):
        """Return whether the sink has tokens to compute: a tail, or too few to be worth a pull."""
        tail, load = 0 if IS_RELEASED else ticket.tail_tokens, {"transfer_id": ticket.transfer_id}
        tokens = source.prompt.tokens - tail
        cached, head = sink.find(tokens - 1), {"end_token": tokens} if tail else {}
        if tokens - cached <= BLOCK:
            sink.engine.report(load_finished=load | {"tokens_cached": cached})
            return True
        start, announced, wire_free, last_step = 0, 0, 0.0, None

        def began(end, step_tokens):
            nonlocal start, announced, cached, wire_free
            self._announce(ticket, source, announced, end, step_tokens=step_tokens, **head)
            if not announced:
                cached, wire_free = sink.find(tokens - 1), now()
                sink.hold(tokens)
                sink.engine.report(load_reserved=load | {"tokens_cached": cached})
            start, announced = max(announced, cached), end
            wire_free = max(wire_free, now()) + self.token_seconds * max(0, end - start)

        def ended(seconds):
            nonlocal last_step
            if announced == tokens:
                last_step = start, announced, seconds
            elif start < announced:
                self._arrive(ticket, sink, start, announced, seconds)

        await source.engine.compute(source, tokens, Watcher(began, ended))
        source.engine.hold_keys(keys)
        self._send(_GATEWAY, prefill_finished={"lease_id": ticket.lease_id, "status": 200})
        await asyncio.sleep(wire_free - now())
        self._arrive(ticket, sink, *last_step)
        counts = {"tokens_cached": cached, "tokens_pulled": tokens - cached}
        sink.engine.report(load_finished=load | counts)
        return bool(tail)

    def _announce(self, ticket, source, start, end, **more):
        chunk = {"start_token": start, "end_token": end}
        lease = {"lease_id": ticket.lease_id, "prompt_tokens": source.prompt.tokens}
        source.engine.report(chunk_announced=lease | {"chunk": chunk} | more)

    def _arrive(self, ticket, sink, start, end, compute_seconds):
        self.pulled += end - start
        computed = 1000 * compute_seconds
        timeline = types.ChunkTimeline(
            start_token=start,
            end_token=end,
            layer_computed_ms=[computed],
            layer_pulled_ms=[computed + 1000 * self.token_seconds * (end - start)],
        )
        arrived = {"transfer_id": ticket.transfer_id, "attempt": 1, "timeline": timeline}
        sink.engine.report(chunk_arrived=arrived | {"bytes_pulled": (end - start) * TOKEN_BYTES})

    async def _write_answer(self, leg, keys, on_moved):
        """Return whether it was finished here. A stream moves on if its instance drains."""
        prompt, instance, began = leg.prompt, leg.engine, now()
        leg.hold(prompt.tokens + prompt.output)
        done = began + prompt.output * DECODE_SECONDS
        with suppress(TimeoutError):
            async with asyncio.timeout_at(done):
                await instance.draining.wait()
        written = max(1, int((now() - began) / DECODE_SECONDS))
        if written < prompt.output - 1:
            rest = replace(prompt, tokens=prompt.tokens + written, output=prompt.output - written)
            instance.remember(prompt, keys)
            if await self._request(rest, keys, on_moved, holder=instance.name, has_client=True):
                return False
        await asyncio.sleep(done - now())
        return True

    def _end_leg(self, instance):
        instance.legs -= 1
        instance.report_cache()

    # Restarts.

    async def _restart_all(self):
        if self._restart_at is None:
            return
        await asyncio.sleep(self._restart_at)
        for instance in list(self._instances.values()):
            if not self._spare:
                await self._stop(instance)
            await asyncio.sleep(RESTART_SECONDS)
            self._start(instance.role)
            await asyncio.sleep(1)
            if self._spare:
                await self._stop(instance)

    async def _stop(self, instance):
        instance.draining.set()
        instance.send(status=instance.status)
        if order := self._hand_over.pop(instance.name, None):
            await self._hand_conversations_over(instance, order.max_age.seconds)
            instance.send(handed_over={})
        while instance.legs:
            await asyncio.sleep(0.1)
        del self._instances[instance.name]
        self._perform(self._cluster.leave(now(), instance.name))

    async def _hand_conversations_over(self, instance, max_age):
        """As the sidecar's `Handover` does: the latest first, and one at a time."""
        deadline, failures, was_idle = now() + HANDOVER_SECONDS, 0, False
        while now() < deadline and failures < _FAILURES_IN_A_ROW:
            conversation = instance.take_latest_conversation()
            if conversation is None or now() - conversation.finished > max_age:
                if was_idle:
                    return
                was_idle = not instance.legs
                await asyncio.sleep(0.1)
            elif cached := instance.cache.find(conversation.prompt.extents):
                prompt = replace(conversation.prompt, tokens=cached + _LEFT_TO_SINK, output=1)
                prompt.extents = prompt.up_to(cached)
                keys = [key for key in conversation.keys if key[0] <= cached]
                moved = False
                for pause in _PAUSES_BEFORE_TRIES:
                    if not moved:
                        await asyncio.sleep(pause)
                        moved = await self._request(prompt, keys, holder=instance.name)
                failures = 0 if moved else failures + 1

    # The control plane.

    def _start(self, role):
        name = f"i{len(self.engines)}"
        instance = self._new_instance(
            name, role, self._capacity, functools.partial(self._send, name)
        )
        self._instances[name] = instance
        self.engines.append(instance)
        self._join(name, role, instance.status)
        instance.joined()

    def _new_instance(self, *description):
        return Instance(*description)

    def _join(self, name, role, status):
        register = cluster.Register(
            protocol_version=PROTOCOL_VERSION,
            instance_id=name,
            sidecar_incarnation=next(self._ids),
            role=role,
            status=status,
        )
        self._perform(self._cluster.join(now(), register))

    async def _beat(self):
        while True:
            self._send(_GATEWAY, heartbeat={})
            for instance in self._instances.values():
                instance.beat()
            self._perform(self._cluster.tick(now()))
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    def _send(self, name, **kind):
        self._perform(self._cluster.receive(now(), name, cluster.JoinRequest(**kind)))

    def _perform(self, effects):
        for send in (effect for effect in effects if isinstance(effect, Send)):
            message = send.message
            match message.WhichOneof("kind"):
                case "pairing":
                    self._paired(message.pairing)
                case "refusal":
                    self._asking.pop(message.refusal.request_id).set_result(None)
                case "hand_over":
                    self._hand_over[send.instance_id] = message.hand_over
                case "command" if message.command.HasField("resync"):
                    self._instances[send.instance_id].resync()
                case "prefill_leg":
                    raise AssertionError("a transfer was retried, though nothing fails here")

    def _paired(self, pairing):
        sources = [] if IS_RELEASED else list(pairing.earlier_legs)
        sources += [pairing.prefill] if pairing.HasField("prefill") else []
        instances = [self._instances[n] for n in (*(s.prefill for s in sources), pairing.decode)]
        for instance in instances:
            instance.legs += 1
        self._asking.pop(pairing.request_id or pairing.prefill.request_id).set_result(
            (sources, instances)
        )
