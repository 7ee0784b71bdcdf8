"""Engines that take no time but send all of real ones' messages, so only kvrelay is measured.

    python -m benchmarks.instant_engine PORT SIDECAR [PORT SIDECAR ...]

They answer completions of token ids, and play their connectors' parts: the prefill leg announces a
chunk, and the decode leg waits for its pull order. If a request says `"pull": false`, its transfer
is an empty one instead, and the decode leg waits only until the prefill leg has been answered.
"""

import asyncio
import secrets
import sys
from functools import cache, partial

import grpc
import httptools
import msgspec
import uvloop

from kvrelay.v1 import connector_pb2 as pb
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.connector_pb2_grpc import ConnectorServiceStub
from kvrelay_core.engine_config import PrefixKeys, Ticket
from kvrelay_core.frames import Outbox, unpack
from kvrelay_core.rpc import CHANNEL_OPTIONS

LAYERS, BLOCK_SIZE, BLOCKS = 32, 16, 1 << 20
TOPOLOGY = types.Topology(
    block_size=BLOCK_SIZE,
    tp_size=1,
    stage_layers=[LAYERS],
    layers=[0] * LAYERS,
    formats=[
        types.PageFormat(
            retention=types.RETENTION_FULL,
            block_size=BLOCK_SIZE,
            kernel_block_size=BLOCK_SIZE,
            heads=8,
            rows=BLOCK_SIZE,
            row_size=512,
            packing=types.PACKING_TOKEN,
            sharding=types.Sharding(heads=8, packing=types.PACKING_TOKEN),
        )
    ],
)
HEAD = {
    "id": "cmpl-0123456789abcdef",
    "object": "text_completion",
    "created": 1,
    "model": "instant",
}
MODELS = {"data": [{"id": "instant"}]}
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n\r\n"
)


class Completion(msgspec.Struct):
    prompt: msgspec.Raw
    max_tokens: int = 16
    stream: bool = False
    return_token_ids: bool = False
    pull: bool = True
    kv_transfer_params: dict | None = None


def whole(payload):
    body = msgspec.json.encode(payload)
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % len(body) + body


def choice(finish_reason, token_ids=None, prompt_token_ids=None):
    return {
        **{"index": 0, "text": " word", "logprobs": None, "finish_reason": finish_reason},
        **{"stop_reason": None, "prompt_token_ids": prompt_token_ids, "token_ids": token_ids},
    }


@cache
def answer(prompt_tokens, tokens, stream, with_ids):
    """A whole response. As from vLLM, each event of a stream is an HTTP chunk of its own."""
    if not stream:
        return whole(HEAD | {"choices": [choice("length")], "kv_transfer_params": {}})
    events = []
    for count in range(1, tokens + 1):
        ids = ([1000 + count], [*range(prompt_tokens)] if count == 1 else None) if with_ids else ()
        chunk = HEAD | {"choices": [choice("length" if count == tokens else None, *ids)]}
        events.append(b"data: %s\n\n" % msgspec.json.encode(chunk | {"usage": None}))
    events += [b"data: [DONE]\n\n", b""]
    return STREAM_HEAD + b"".join(b"%x\r\n%s\r\n" % (len(event), event) for event in events)


class Connector:
    def __init__(self):
        self._outbox = Outbox(pb.AttachRequest)
        self._loads = {}
        self._leases = {}
        self._held = set()
        self._cache_sequence = 0

    async def attach(self, address):
        engine = types.Engine(
            incarnation=secrets.token_hex(4),
            ranks=[types.Rank(address="127.0.0.1:1")],
            block_size=BLOCK_SIZE,
            total_blocks=BLOCKS,
            transports=["tcp"],
            topology=TOPOLOGY,
        )
        async with grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) as channel:
            stream = ConnectorServiceStub(channel).Attach(wait_for_ready=True)
            await stream.write(pb.AttachRequest(engine=engine, reads_batches=True))
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._outbox.write_to(stream.write))
                tasks.create_task(self._send_heartbeats())
                async for frame in stream:
                    for response in unpack(frame):
                        self._outbox.batching |= response.reads_batches
                        self._handle_command(response.command)

    def announce(self, ticket, tokens):
        blocks = self._leases[ticket.lease_id] = -(-tokens // BLOCK_SIZE)
        announced = pb.ChunkAnnounced(
            transfer_id=ticket.transfer_id,
            lease_id=ticket.lease_id,
            prompt_tokens=tokens,
            step_tokens=tokens,
            chunk=types.Chunk(end_token=tokens, blocks=[{"block_ids": range(blocks)}]),
        )
        self._report(chunk_announced=announced)
        self._report(usage=self._usage())

    def load(self, ticket, tokens, then):
        self._loads[ticket.transfer_id] = tokens, then
        self._report(load_waiting={"transfer_id": ticket.transfer_id, "prompt_tokens": tokens})

    def load_nothing(self, ticket, tokens):
        counts = {"prompt_tokens": tokens, "tokens_cached": tokens}
        self._report(load_finished={"transfer_id": ticket.transfer_id, **counts})

    def cache(self, prefix):
        """Hold this prompt in place of the one before, as a full cache would."""
        keys = set(prefix.keys)
        self._report_cache(stored=keys - self._held, evicted=self._held - keys)
        self._held = keys

    def _handle_command(self, command):
        match command.WhichOneof("kind"):
            case "pull_order":
                self._pull(command.pull_order.transfer_id)
            case "release" if self._leases.pop(command.release.lease_id, None):
                self._report(usage=self._usage())
            case "resync":
                self._report_cache(stored=self._held, complete=True)

    def _pull(self, transfer_id):
        tokens, then = self._loads.pop(transfer_id)
        ours = {"transfer_id": transfer_id}
        self._report(load_reserved=ours)
        self._report(chunk_arrived=pb.ChunkArrived(**ours, attempt=1, timeline=timeline(tokens)))
        self._report(load_finished=ours | {"prompt_tokens": tokens, "tokens_pulled": tokens})
        then()

    async def _send_heartbeats(self):
        while True:
            holdings = pb.Holdings(
                lease_ids=self._leases,
                load_progress=dict.fromkeys(self._loads, 0),
                usage=self._usage(),
                cache_sequence=self._cache_sequence,
            )
            self._report(holdings=holdings)
            await asyncio.sleep(1)

    def _usage(self):
        pinned = sum(self._leases.values())
        return pb.PoolUsage(pinned_blocks=pinned, free_blocks=BLOCKS - pinned)

    def _report_cache(self, **change):
        self._cache_sequence += 1
        self._report(cache=pb.CacheUpdate(sequence=self._cache_sequence, **change))

    def _report(self, **kind):
        self._outbox.post(pb.AttachRequest(report=kind))


@cache
def timeline(tokens):
    times = [0] * LAYERS
    return types.ChunkTimeline(end_token=tokens, layer_computed_ms=times, layer_pulled_ms=times)


class Rendezvous:
    """Lets the decode leg of an empty transfer wait for its prefill leg."""

    def __init__(self):
        self._first = {}

    def arrive(self, transfer_id, then=None):
        """Note one leg's arrival. When both have arrived, call the `then` that one of them gave."""
        if transfer_id in self._first:
            (self._first.pop(transfer_id) or then)()
        else:
            self._first[transfer_id] = then


class Connection(asyncio.Protocol):
    def __init__(self, connector, rendezvous):
        self._rendezvous = rendezvous
        self._connector = connector
        self._parser = httptools.HttpRequestParser(self)
        self._body = bytearray()

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, data):
        self._body += data

    def on_message_complete(self):
        body, self._body = self._body, bytearray()
        if body:
            self._complete(msgspec.json.decode(body, type=Completion))
        else:
            self._transport.write(whole(MODELS))

    def _complete(self, request):
        connector, tokens = self._connector, bytes(request.prompt).count(b",") + 1
        ticket = Ticket.from_params(request.kv_transfer_params)

        def respond():
            shape = request.max_tokens, request.stream, request.return_token_ids
            self._transport.write(answer(tokens, *shape))
            if request.pull and (prefix := PrefixKeys.from_params(request.kv_transfer_params)):
                connector.cache(prefix)

        def respond_without_pulling():
            respond()
            connector.load_nothing(ticket, tokens)

        match ticket and ticket.leg, request.pull:
            case "prefill", True:
                connector.announce(ticket, tokens)
                respond()
            case "decode", True:
                connector.load(ticket, tokens, then=respond)
            case "prefill", False:
                respond()
                self._rendezvous.arrive(ticket.transfer_id)
            case "decode", False:
                self._rendezvous.arrive(ticket.transfer_id, then=respond_without_pulling)
            case _:
                respond()


async def serve(port, sidecar, rendezvous):
    connector = Connector()
    connection = partial(Connection, connector, rendezvous)
    async with await asyncio.get_running_loop().create_server(connection, "127.0.0.1", int(port)):
        await connector.attach(sidecar)


async def main(arguments):
    rendezvous = Rendezvous()
    engines = zip(arguments[::2], arguments[1::2], strict=True)
    await asyncio.gather(*(serve(port, sidecar, rendezvous) for port, sidecar in engines))


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1:]))
