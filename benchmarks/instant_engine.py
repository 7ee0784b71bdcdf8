"""An engine that takes no time but says all that a real one would, so only kvrelay is measured."""

import asyncio
import sys

import uvloop
from aiohttp import web

from kvrelay.v1 import connector_pb2 as pb
from kvrelay.v1 import types_pb2 as types
from kvrelay_core.credentials import Token
from kvrelay_core.engine_config import Ticket
from tests.sidecar.fake_engine import FakeConnector

LAYERS = 32


class InstantEngine:
    def __init__(self, sidecar):
        self._orders = {}
        self._connector = FakeConnector(sidecar, Token(), interval=1, on_command=self._obey)

    async def complete(self, request):
        body = await request.json()
        ticket, tokens = Ticket.from_params(body["kv_transfer_params"]), len(body["prompt"])
        if ticket.leg == "prefill":
            self._announce(ticket, tokens)
        else:
            await self._load(ticket.transfer_id, tokens)
        return web.json_response({"choices": [{"index": 0, "text": "a"}]})

    def _obey(self, command):
        if waiting := self._orders.pop(command.pull_order.transfer_id, None):
            waiting.set()

    def _announce(self, ticket, tokens):
        run = types.BlockRun(block_ids=range(-(-tokens // 16)))
        announced = pb.ChunkAnnounced(
            transfer_id=ticket.transfer_id,
            lease_id=ticket.lease_id,
            prompt_tokens=tokens,
            chunk=types.Chunk(end_token=tokens, blocks=[run]),
        )
        self._connector.report(chunk_announced=announced)

    async def _load(self, transfer_id, tokens):
        report, ours = self._connector.report, {"transfer_id": transfer_id}
        self._orders[transfer_id] = ordered = asyncio.Event()
        report(load_waiting=pb.LoadWaiting(**ours, prompt_tokens=tokens))
        await ordered.wait()
        times = [0] * LAYERS
        timeline = types.ChunkTimeline(
            end_token=tokens, layer_computed_ms=times, layer_pulled_ms=times
        )
        report(load_reserved=pb.LoadReserved(**ours))
        report(chunk_arrived=pb.ChunkArrived(**ours, attempt=1, timeline=timeline))
        report(load_finished=pb.LoadFinished(**ours, prompt_tokens=tokens, tokens_pulled=tokens))


async def application(sidecar):
    async def models(_):
        return web.json_response({"data": [{"id": "instant"}]})

    app = web.Application()
    app.router.add_post("/v1/completions", InstantEngine(sidecar).complete)
    app.router.add_get("/v1/models", models)
    app.router.add_get("/health", models)
    return app


if __name__ == "__main__":
    port, sidecar = sys.argv[1:]
    loop = uvloop.new_event_loop()
    web.run_app(application(sidecar), host="127.0.0.1", port=int(port), loop=loop)
