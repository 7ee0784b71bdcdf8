"""An engine with vLLM's wire formats, which a test can hold up or break at any event.

Run as a program, it takes the flags that a sidecar gives `vllm serve`, and SIGUSR1 hangs it.
"""

import argparse
import asyncio
import functools
import itertools
import json
import os
import secrets
import signal
import subprocess
import sys
from dataclasses import dataclass

import grpc
from aiohttp import web

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.connector_pb2 import AttachRequest, Conversation, Holdings, PoolUsage, Report
from kvrelay.v1.connector_pb2_grpc import ConnectorServiceStub
from kvrelay_core.credentials import Token
from kvrelay_core.engine_config import REQUEST_ID
from kvrelay_core.timing import duration
from tests.sidecar import fake_model

MODEL = "story"
DEAD = {"error": {"message": "EngineCore encountered an issue. See stack trace.", "code": 500}}
DONE = b"data: [DONE]\n\n"
TOPOLOGY = types.Topology(
    block_size=16,
    tp_size=1,
    stage_layers=[2],
    layers=[0] * 2,
    formats=[
        types.PageFormat(
            retention=types.RETENTION_FULL,
            block_size=16,
            kernel_block_size=16,
            heads=8,
            rows=16,
            row_size=512,
            packing=types.PACKING_TOKEN,
            sharding=types.Sharding(heads=8, packing=types.PACKING_TOKEN),
        )
    ],
)


def compact(payload):
    return json.dumps(payload, separators=(",", ":"), ensure_ascii=False)


def event(payload, name=""):
    data = compact(payload)
    return ((f"event: {name}\n" if name else "") + f"data: {data}\n\n").encode()


def error(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


class FakeConnector:
    """Attaches to a sidecar and sends heartbeats, and records the commands that it gets."""

    def __init__(self, address, token, interval=0.05, on_command=None, dp=0, features=()):
        self.commands = []
        self._on_command = on_command or self.commands.append
        self.conversations = []
        """What it has to hand over, the latest last."""
        self.beating = True
        self.pinned_blocks = 0
        self.step_seconds = 0
        self._interval = interval
        self._outbox = asyncio.Queue()
        engine = types.Engine(
            incarnation=secrets.token_hex(4),
            ranks=[types.Rank(address="127.0.0.1:1", dp=dp)],
            block_size=16,
            total_blocks=1000,
            transports=["tcp"],
            topology=TOPOLOGY,
            features=features,
        )
        self._outbox.put_nowait(AttachRequest(engine=engine))
        self.task = asyncio.create_task(self._attach(address, token))
        asyncio.get_running_loop().call_later(interval, self._send_heartbeat)

    def report(self, **kind):
        self._outbox.put_nowait(AttachRequest(report=Report(**kind)))

    async def close(self):
        self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)

    async def _attach(self, address, token):
        async with grpc.aio.insecure_channel(address) as channel:
            stream = ConnectorServiceStub(channel).Attach(
                self._requests(), metadata=token.metadata, wait_for_ready=True
            )
            async for response in stream:
                if response.HasField("command"):
                    self._on_command(response.command)
                if response.command.HasField("next_conversation"):
                    latest = self.conversations.pop() if self.conversations else Conversation()
                    self.report(conversation=latest)

    async def _requests(self):
        while True:
            yield await self._outbox.get()

    def _send_heartbeat(self):
        if self.beating:
            usage = PoolUsage(free_blocks=1000, pinned_blocks=self.pinned_blocks)
            self.report(holdings=Holdings(usage=usage, step_age=duration(self.step_seconds)))
        if not self.task.done():
            asyncio.get_running_loop().call_later(self._interval, self._send_heartbeat)


@dataclass
class Seen:
    """A request that the engine received."""

    path: str
    headers: dict
    body: dict
    cancelled: bool = False

    timed_as: str = ""

    @property
    def ticket(self):
        return (self.body.get("kv_transfer_params") or {}).get("kvrelay", {})


class FakeEngine:
    def __init__(self, model=MODEL, max_model_len=fake_model.MAX_MODEL_LEN):
        self.model = model
        self.max_model_len = max_model_len
        self.story = fake_model.STORY
        self.seen = []
        self.stored = {}
        self.running = 0
        self.events_written = 0
        self.tokens_per_event = 1
        self.break_after = None
        """How many events to send before `fault` applies. A whole answer counts as one."""
        self.fault = "cut"
        """cut, end (cleanly), dead (vLLM's error), hang (until `resume`), or an HTTP status."""
        self.resume = asyncio.Event()
        self.headers = {}
        """Those that a middleware adds to every response."""
        self.app = web.Application(client_max_size=1 << 30)
        self.app.on_response_prepare.append(self._add_headers)
        for path in ("completions", "chat/completions", "responses", "messages"):
            self.app.router.add_post(f"/v1/{path}", self._generate)
        self.app.router.add_post("/invocations", self._generate)
        self.app.router.add_get("/metrics", self._metrics)
        self.app.router.add_post("/tokenize", self._tokenize)
        self.app.router.add_get("/v1/responses/{id}", self._stored)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_post("/detokenize", self._detokenize)
        self.app.router.add_get("/health", self._name_route)
        self.app.router.add_route("*", "/{path:.*}", self._name_route)

    def fail(self, fault, after=0):
        self.fault, self.break_after = fault, after

    def write_one_more(self):
        """Let a stream that hangs send one event, and then hang again."""
        self.break_after += 1
        self.resume.set()
        self.resume.clear()

    async def _add_headers(self, _, response):
        response.headers.update(self.headers)

    async def _name_route(self, request):
        return web.json_response({"route": request.path, "model": self.model})

    async def _metrics(self, _):
        if self.fault == "hang":
            await self.resume.wait()
        return web.Response(text="# HELP process_open_fds x\nprocess_open_fds 1\nvllm:up 1\n")

    async def _models(self, _):
        card = {"id": self.model, "max_model_len": self.max_model_len}
        return web.json_response({"object": "list", "data": [card]})

    async def _tokenize(self, request):
        hangs = (self.fault, self.break_after) == ("hang", 0)
        return await (self._generate if hangs else self._name_route)(request)

    async def _detokenize(self, request):
        return web.json_response(
            {"prompt": fake_model.detokenize((await request.json())["tokens"])}
        )

    async def _stored(self, request):
        found = self.stored.get(request.match_info["id"])
        return web.json_response(found) if found else error(404, "no such response")

    async def _generate(self, request):
        try:
            body = json.loads(await request.read())
        except ValueError:
            body = None
        if not isinstance(body, dict):
            return error(400, "1 validation error: json_invalid")
        seen = Seen(request.path, {k.lower(): v for k, v in request.headers.items()}, body)
        if params := body.get("kv_transfer_params"):  # This id is random, so it is kept apart.
            seen.timed_as = params.pop(REQUEST_ID, "")
            if not params:
                del body["kv_transfer_params"]
        self.seen.append(seen)
        self.running += 1
        try:
            return self._refusal(body) or await self._answer(request, body)
        except (asyncio.CancelledError, ConnectionError):
            seen.cancelled = True
            raise
        finally:
            self.running -= 1

    def _refusal(self, body):
        if body.get("model") not in (None, self.model):
            return error(404, f"The model `{body['model']}` does not exist.")
        if not body.keys() & {"prompt", "messages", "input"}:
            return error(400, f"1 validation error: {{'input': '<dict of {len(body)} items>'}}")
        if any(len(prompt) > self.max_model_len for prompt in self._prompts(body)):
            return error(400, "The prompt is too long.")
        if (previous := body.get("previous_response_id")) and previous not in self.stored:
            return error(404, "no such response")
        return error(self.fault, "as the test asked") if isinstance(self.fault, int) else None

    async def _answer(self, request, body):
        request_id = request.headers.get("x-request-id") or body.get("request_id", "none")
        if not body.get("stream"):
            if self.break_after == 0 and await self._inject_fault(request):
                return web.json_response(DEAD, status=500)
            return web.json_response(self._whole(request.path, body, request_id), dumps=compact)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        for count, data in enumerate(self.events(request.path, body, request_id)):
            if count == self.break_after and await self._inject_fault(request):
                if self.fault == "dead":
                    await response.write(f"data: {json.dumps(DEAD)}\n\n".encode() + DONE)
                break
            await response.write(data)
            self.events_written += 1
        return response

    async def _inject_fault(self, request):
        """Apply `fault`, and say whether the rest of the answer is lost."""
        if self.fault == "hang":
            await self.resume.wait()
            return self.fault == "dead"  # A test may have changed it meanwhile.
        if self.fault == "cut":
            # The sidecars share this event loop, so yield until they have passed on what was sent.
            for _ in range(100):
                await asyncio.sleep(0)
            request.transport.close()
        return True

    def _prompts(self, body):
        if ids := (body.get("kv_transfer_params") or {}).get("prompt_token_ids"):
            return [ids]
        prompt = body.get("prompt") or body.get("input") or str(body["messages"][-1]["content"])
        batch = prompt if isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]
        return [fake_model.tokenize(p) if isinstance(p, str) else p for p in batch]

    def _choices(self, body):
        """Each choice's prompt and steps."""

        def default(prompt):
            # A chat runs on until its context is full, which for these tests is soon.
            return max(24 - len(prompt), 1) if "messages" in body else 16

        limit = body.get("max_completion_tokens") or body.get("max_tokens")
        return [
            (prompt, list(fake_model.generate(prompt, body, limit or default(prompt), self.story)))
            for prompt in self._prompts(body)
            for _ in range(body.get("n", 1))
        ]

    def _usage(self, body, completion_tokens):
        prompt_tokens = sum(map(len, self._prompts(body)))
        return {
            "prompt_tokens": prompt_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "completion_tokens": completion_tokens,
        }

    def _whole(self, path, body, request_id):
        wholes = [fake_model.merged(steps) for _, steps in self._choices(body)]
        if path == "/v1/responses":
            response = {"id": body.get("request_id", "resp_0"), "output": wholes[0].text}
            if body.get("store", True):
                self.stored[response["id"]] = response
            return response
        choices = [
            {"index": index, "text": whole.text, "finish_reason": whole.finish_reason}
            for index, whole in enumerate(wholes)
        ]
        for choice, whole in zip(choices, wholes, strict=True):
            choice["token_ids"] = whole.ids if body.get("return_token_ids") else None
        usage = self._usage(body, sum(len(whole.ids) for whole in wholes))
        return {"id": f"cmpl-{request_id}", "choices": choices, "usage": usage}

    def events(self, path, body, request_id):
        choices = self._choices(body)
        if path in ("/v1/responses", "/v1/messages"):
            first, last = ("message_start", "message_stop")
            if path == "/v1/responses":
                first, last = ("response.created", "response.completed")
            yield event({"type": first}, first)
            yield from (event({"delta": step.text}, "delta") for step in choices[0][1])
            yield event({"type": last}, last)
            return
        head = {"id": f"cmpl-{request_id}", "object": "chunk", "created": id(self), "model": MODEL}
        for index, (prompt, steps) in enumerate(choices):
            yield from self._choice_events(head, "chat" in path, body, index, prompt, steps)
        if (body.get("stream_options") or {}).get("include_usage"):
            usage = self._usage(body, sum(len(steps) for _, steps in choices))
            yield event(head | {"choices": [], "usage": usage})
        yield DONE

    def _choice_events(self, head, chat, body, index, prompt, steps):
        with_ids = body.get("return_token_ids")
        prompt_ids = prompt if with_ids else None
        if chat:
            opening = {"index": index, "delta": {"role": "assistant", "content": ""}}
            yield event(head | {"choices": [opening], "prompt_token_ids": prompt_ids})
        offset = count = 0
        for start in range(0, len(steps), self.tokens_per_event):
            step = fake_model.merged(steps[start : start + self.tokens_per_event])
            count += len(step.ids)
            tokens = [fake_model.detokenize([token]) for token in step.ids]
            *offsets, offset = itertools.accumulate(map(len, tokens), initial=offset)
            choice = {"index": index}
            if chat:
                logprobs = {"content": [{"token": token, "logprob": -0.5} for token in tokens]}
                choice |= {"delta": {"content": step.text}}
            else:
                logprobs = {"text_offset": offsets, "tokens": tokens}
                choice |= {"text": step.text, "prompt_token_ids": None if start else prompt_ids}
            choice |= {"logprobs": logprobs if body.get("logprobs") else None}
            choice |= {"finish_reason": step.finish_reason}
            if step.finish_reason or not chat:
                choice |= {"stop_reason": step.stop_reason}
            chunk = head | {"choices": [choice | {"token_ids": step.ids if with_ids else None}]}
            if (body.get("stream_options") or {}).get("continuous_usage_stats"):
                chunk["usage"] = self._usage(body, count)
            yield event(chunk)


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--uds")
    parser.add_argument("--kv-transfer-config", type=json.loads)
    parser.add_argument("--crash", action="store_true")
    arguments, _ = parser.parse_known_args()
    # This child stands for vLLM's engine core, which does not exit with its API server.
    subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
    if arguments.crash:
        sys.exit("no such model: absent")
    runner = web.AppRunner(FakeEngine().app, handler_cancellation=True)
    await runner.setup()
    await web.UnixSite(runner, arguments.uds).start()
    sidecar = arguments.kv_transfer_config["kv_connector_extra_config"]["sidecar"]
    connector = FakeConnector(sidecar, Token(os.environ.get("KVRELAY_CLUSTER_TOKEN", "")))
    hang = functools.partial(setattr, connector, "step_seconds", 3600)
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, hang)
    await asyncio.wait([connector.task])
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
