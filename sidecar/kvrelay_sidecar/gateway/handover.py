"""Moves a draining instance's recent conversations into other engines' caches.

Each is sent through the gateway as a request for one token, which the control plane runs only with
a loan from this instance. The engine that borrows it computes two tokens, and then holds the
conversation under the keys that its next turn will look for.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from opentelemetry.trace import SpanKind, Tracer

from kvrelay.v1.cluster_pb2 import HandOver, Move
from kvrelay.v1.connector_pb2 import Conversation
from kvrelay_core.engine_config import PrefixKeys
from kvrelay_core.names import dp_instance_id
from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.eligibility import Demand
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.engine.client import EngineClient
from kvrelay_sidecar.engine.server import Server
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.exchange import Exchange
from kvrelay_sidecar.gateway.job import NoClient, Prompt, own_job
from kvrelay_sidecar.gateway.placement import MoveRefused
from kvrelay_sidecar.telemetry.spans import start_trace

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_RETRY_PAUSES = (0.1, 0.2, 0.4)
"""A move is refused while any request waits for room, which on a busy cluster passes quickly."""
_MAX_FAILURES_IN_A_ROW = 8
"""Past this many, the cause is taken to lie with the cluster and not with the conversations."""
_PAST_THE_CACHE = 2
"""A loan stops this many tokens short of its prompt's end, so the prompt is that much longer."""


@dataclass(frozen=True, slots=True)
class Handover:
    """Carries out the `HandOver` orders of a sidecar's ranks."""

    _context: GatewayContext
    _server: Server
    _engine: EngineClient
    _tracer: Tracer
    _timeout: float

    async def run(self, dp_rank: int, order: HandOver) -> None:
        """Move the latest first, including those whose requests end meanwhile."""
        holder = dp_instance_id(self._context.directory.own_id, dp_rank)
        relay, moved, failures = self._server.relays[dp_rank], 0, 0
        try:
            async with asyncio.timeout(self._timeout):
                was_idle = False
                while failures < _MAX_FAILURES_IN_A_ROW and self._has_somewhere_to_go(holder):
                    conversation = await relay.next_conversation(order.max_age)
                    if not conversation.token_ids:
                        if was_idle:
                            break
                        was_idle = not self._engine.legs[dp_rank]
                        await asyncio.sleep(_POLL_SECONDS)
                    elif await self._move(holder, conversation):
                        moved, failures = moved + 1, 0
                    else:
                        failures += 1
        except TimeoutError:
            log.warning("the handover has run out of time, after %g s", self._timeout)
        log.info("%s has handed %d conversations over", holder, moved)

    def _has_somewhere_to_go(self, holder: str) -> bool:
        """False when, for example, the whole cluster is being stopped."""
        return self._context.directory.has_spare("", [holder])

    async def _move(self, holder: str, conversation: Conversation) -> bool:
        model = conversation.adapter or self._context.directory.resolve("")
        moved = True
        for prompt in _prompts(holder, model, conversation):
            try:
                moved &= await self._send_until_accepted(prompt)
            except ApiError as error:
                log.warning("a conversation stays on %s: %s", holder, error.message)
                moved = False
        self._context.metrics.moves.labels("conversation", "moved" if moved else "stayed").inc()
        return moved

    async def _send_until_accepted(self, prompt: Prompt) -> bool:
        """The engine gives each conversation only once, and the latest are the most valuable."""
        for pause in _RETRY_PAUSES:
            with suppress(MoveRefused):
                return await self._send(prompt)
            await asyncio.sleep(pause)
        return await self._send(prompt)

    async def _send(self, prompt: Prompt) -> bool:
        trace = start_trace(self._tracer, "kvrelay.request", SpanKind.SERVER, {})
        job = own_job(self._context, "handover", prompt.body, trace)
        try:
            answer = await Exchange(self._context, job, NoClient()).run(prompt)
        finally:
            trace.span.end()
        return answer is not None and answer.status == 200


def _prompts(holder: str, model: str, conversation: Conversation) -> Iterator[Prompt]:
    """One for each point from which the conversation could be resumed."""
    pieces = sorted(zip(conversation.key_ends, conversation.keys, strict=True))
    padded = [*conversation.token_ids, *conversation.token_ids[:_PAST_THE_CACHE]]
    for cached in conversation.cached_ends:
        length = cached + _PAST_THE_CACHE
        fields = {"model": model, "prompt": padded[:length], "max_tokens": 1, "temperature": 0}
        salt = {"cache_salt": conversation.cache_salt} if conversation.cache_salt else {}
        body = Body.parse(msgspec.json.encode(fields | salt))
        assert body is not None
        ends = [end for end, _ in pieces if end <= cached]
        prefix = PrefixKeys([key for _, key in pieces[: len(ends)]], ends, length)
        yield Prompt(body, Demand(length, "", length, 1), prefix, Move(holder=holder))
