"""Real sidecars in the test's own event loop, between fake engines and a fake control plane."""

import asyncio
import json
from contextlib import AsyncExitStack
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from kvrelay.v1.types_pb2 import Role
from kvrelay_core.address import Address
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_sidecar.cluster.directory import READY
from kvrelay_sidecar.config import SidecarConfig
from kvrelay_sidecar.sidecar import Sidecar, started
from tests.sidecar.fake_control import FakeControl
from tests.sidecar.fake_engine import MODEL, FakeConnector, FakeEngine
from tests.sidecar.fake_model import MAX_MODEL_LEN

ANY_PORT = Address("127.0.0.1", 0)
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
PROMPT = {"prompt": "Tell me?"}
MESSAGES = {"messages": [{"role": "user", "content": "Tell me?"}]}
STREAM = PROMPT | {"stream": True}
OPENING = "One café, 5 €"
"""The answer to these, at the default 16 tokens."""


async def until(condition):
    """Wait for `condition` to give something true, and return that."""
    async with asyncio.timeout(30):
        while not (value := condition()):
            await asyncio.sleep(0.003)
    return value


def payloads(stream):
    lines = stream.decode().split("\n")
    return [json.loads(line[len("data: ") :]) for line in lines if line.startswith("data: {")]


def text_of(stream):
    choices = [choice for chunk in payloads(stream) for choice in chunk.get("choices", ())]
    return "".join(c["text"] if "text" in c else c["delta"]["content"] for c in choices)


@dataclass
class Result:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def text(self):
        if self.headers["content-type"].startswith("text/event-stream"):
            return text_of(self.body)
        return self.json["choices"][0]["text"]


@dataclass
class Node:
    session: aiohttp.ClientSession
    sidecar: Sidecar
    engine: FakeEngine
    engine_url: str
    connector: FakeConnector | None
    stack: AsyncExitStack

    @property
    def url(self):
        return self.sidecar.identity.url

    @property
    def context(self):
        return self.sidecar.drain.context

    @property
    def status(self):
        return self.context.instance.status

    @property
    def is_idle(self):
        drain = self.sidecar.drain
        counts = (drain.gateway.active_requests, drain.engine.active_legs, self.engine.running)
        return not any(counts) and not self.context.requests

    def metric(self, name, **labels):
        return self.context.metrics.registry.get_sample_value(f"kvrelay_sidecar_{name}", labels)

    async def call(self, method, path, base=None, **options):
        async with self.session.request(method, (base or self.url) + path, **options) as response:
            return Result(response.status, response.headers, await response.read())

    async def post(self, body, path=COMPLETIONS, **options):
        return await self.call("POST", path, json=body, **options)

    def begin(self, body, path=COMPLETIONS, **options):
        return asyncio.create_task(self.post(body, path, **options))


class Rig:
    def __init__(self, stack):
        self.nodes = {}
        self.control = None
        self.credentials = ClusterCredentials()
        self._stack = stack

    async def start(self, *names, silence=60, stall=60, **options):
        """Instances whose names begin with p are for prefill, and the others for decode."""
        self.control = FakeControl(self.credentials.token, self.credentials.tls, silence, stall)
        await self.control.start()
        self._stack.push_async_callback(self.control.stop)
        self.session = await self._stack.enter_async_context(aiohttp.ClientSession())
        nodes = [await self.add(name, **options) for name in names]
        await self.all_ready()
        return nodes

    async def add(self, name, model=MODEL, attach=True, max_model_len=MAX_MODEL_LEN, **options):
        stack = await self._stack.enter_async_context(AsyncExitStack())
        engine = FakeEngine(model, max_model_len)
        runner = web.AppRunner(engine.app, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        defaults = {
            "role": Role.ROLE_PREFILL if name.startswith("p") else Role.ROLE_DECODE,
            "control": (Address("127.0.0.1", self.control.port),),
            "instance_id": name,
            "engine_url": f"http://127.0.0.1:{runner.addresses[0][1]}",
            "connector_listen": str(ANY_PORT),
            "credentials": self.credentials,
            **dict.fromkeys(("listen", "peer_listen", "kv_listen"), ANY_PORT),
        }
        config = SidecarConfig(**defaults | options)
        sidecar = await stack.enter_async_context(started(config))
        node = self.nodes[name] = Node(
            self.session, sidecar, engine, config.engine_url, None, stack
        )
        if attach:
            self.attach(node)
        return node

    def attach(self, node, token=None, **options):
        token = self.credentials.token if token is None else token
        node.connector = FakeConnector(node.sidecar.connector_address, token, **options)
        node.stack.push_async_callback(node.connector.close)

    async def all_ready(self):
        def sees_all(node):
            directory = node.context.directory
            return all(
                directory.is_listed(n) and directory.get(n).state == READY for n in self.nodes
            )

        await until(lambda: all(map(sees_all, self.nodes.values())))

    async def configure(self, **settings):
        def has_them(node):
            return all(getattr(node.context.control.settings, n) == v for n, v in settings.items())

        self.control.configure(**settings)
        await until(lambda: all(map(has_them, self.nodes.values())))

    async def lose_control(self):
        await self.control.stop()
        await until(lambda: not any(node.context.control.joined for node in self.nodes.values()))

    async def idle(self):
        await until(lambda: all(node.is_idle for node in self.nodes.values()))


async def second_rank(rig, node):
    connector = FakeConnector(node.sidecar.connector_address, rig.credentials.token, dp=1)
    node.stack.push_async_callback(connector.close)
    peers = rig.control.peers
    await until(lambda: "d/dp1" in peers and peers["d"].state == peers["d/dp1"].state == READY)
    await until(lambda: rig.control.got("report", "d/dp1"))
    return connector
