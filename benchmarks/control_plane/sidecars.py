"""Sidecars with no engines behind them, which send every message that a real transfer causes.

Each has its own connection and the real `ControlLink`. The generator must outrun the control plane
on one core, so it fills in one template of each message, which `send` encodes at once.
"""

import asyncio
import json
import random
import secrets
from collections import deque
from dataclasses import dataclass

from kvrelay.v1 import cluster_pb2 as cluster
from kvrelay.v1 import connector_pb2 as connector
from kvrelay.v1 import types_pb2 as types
from kvrelay_core.control_link import ControlLink
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_sidecar.api.prefixes import piece_ends

MODEL = "meta-llama/Llama-3.1-8B-Instruct"
LAYERS, BLOCK, POOL, BYTES_PER_TOKEN = 32, 16, 8192, 131_072
PROMPT, SYSTEM_PROMPT, SYSTEM_PROMPTS = 2000, 512, 64
PREFILL_SECONDS, STEP_SECONDS, DECODE_SECONDS = 0.1, 0.01, 0.5

_BLOCKS = PROMPT // BLOCK
_ENDS = list(piece_ends(PROMPT))
_SHARED = sum(end <= SYSTEM_PROMPT for end in _ENDS)


def _keys(count):
    return [random.getrandbits(63) for _ in range(count)]


def _report(**kind):
    return cluster.JoinRequest(report=connector.Report(**kind))


def _timeline():
    computed = [1000 * PREFILL_SECONDS * (layer + 1) / LAYERS for layer in range(LAYERS)]
    return types.ChunkTimeline(
        end_token=PROMPT,
        layer_computed_ms=computed,
        pull_start_ms=computed[0],
        layer_pulled_ms=[time + 1 for time in computed],
    )


_SYSTEM_KEYS = [_keys(_SHARED) for _ in range(SYSTEM_PROMPTS)]
_CHUNK = types.Chunk(
    end_token=PROMPT, blocks=[types.BlockRun(block_ids=random.sample(range(POOL), _BLOCKS))]
)
_PAGE = types.PageFormat(
    retention=types.RETENTION_FULL,
    block_size=BLOCK,
    kernel_block_size=BLOCK,
    heads=8,
    rows=BLOCK,
    row_size=BYTES_PER_TOKEN // LAYERS // 8,
    packing=types.PACKING_TOKEN,
)
_PAIR = cluster.JoinRequest(
    pair={"model": MODEL, "prompt_tokens": PROMPT, "prefix": {"end_tokens": _ENDS}}
)
_ANNOUNCED = _report(
    chunk_announced={
        "prompt_tokens": PROMPT,
        "step_tokens": PROMPT,
        "prompt_digest": bytes(32),
        "chunk": _CHUNK,
    }
)
_WAITING = _report(load_waiting={"prompt_tokens": PROMPT})
_RESERVED = _report(load_reserved={})
_ARRIVED = _report(
    chunk_arrived={
        "attempt": 1,
        "bytes_pulled": PROMPT * BYTES_PER_TOKEN,
        "timeline": _timeline(),
        "elapsed_ms": 1000 * PREFILL_SECONDS + 1,
        "exposed_ms": 1,
    }
)
_LOADED = _report(load_finished={"prompt_tokens": PROMPT, "tokens_pulled": PROMPT})
_USAGE = _report(usage={})
_LEG_OVER = cluster.JoinRequest(prefill_finished={"status": 200})
_ANSWERED = cluster.JoinRequest(request_finished={"answered": True})


@dataclass(slots=True)
class Request:
    id: str
    gateway: "Sidecar"
    intended: float
    """When the request was due. Latency counts from here, so a late generator hides no delay."""
    system_prompt: int
    own_keys: list
    prefill: "Sidecar" = None
    decode: "Sidecar" = None
    transfer_id: str = ""
    lease_id: str = ""


class Cache:
    """An engine's prefix cache. It is full from the start, so each new prompt evicts the oldest."""

    def __init__(self):
        prompts = POOL * BLOCK // PROMPT
        self.sequence = 0
        self._system_prompts = set()
        self._prompts = deque(_keys(len(_ENDS) - _SHARED) for _ in range(prompts))

    def add(self, request):
        message = self._update()
        update = message.report.cache
        if request.system_prompt not in self._system_prompts:
            self._system_prompts.add(request.system_prompt)
            update.stored.extend(_SYSTEM_KEYS[request.system_prompt])
        self._prompts.append(request.own_keys)
        update.stored.extend(request.own_keys)
        update.evicted.extend(self._prompts.popleft())
        return message

    def describe(self):
        message = self._update()
        message.report.cache.complete = True
        for keys in (*(_SYSTEM_KEYS[number] for number in self._system_prompts), *self._prompts):
            message.report.cache.stored.extend(keys)
        return message

    def _update(self):
        self.sequence += 1
        message = cluster.JoinRequest()
        message.report.cache.sequence = self.sequence
        return message


class Sidecar:
    """A gateway and an engine in one. `traffic` stands in for the clients and the legs' HTTP."""

    def __init__(self, name, role, address, traffic):
        self.name = name
        self.link = ControlLink([address], ClusterCredentials())
        self._role = role
        self._traffic = traffic
        self._send = self.link.send
        self._later = asyncio.get_running_loop().call_later
        self._cache = Cache()
        self._requests = {}
        self._leases = set()
        self._loads = {}
        self._legs = 0
        self._last_holdings = None
        self._later(random.random(), self._report_holdings)

    # What `ControlLink` calls.

    def registration(self):
        card = {"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": 32768}
        card["permission"] = "x" * 350  # As long as vLLM's.
        engine = types.Engine(
            incarnation=secrets.token_hex(16),
            fingerprint={f"field_{number}": "its value" for number in range(13)},
            ranks=[types.Rank(address=f"{self.name}.invalid:5600")],
            block_size=BLOCK,
            total_blocks=POOL,
            transports=["tcp"],
            topology=types.Topology(
                block_size=BLOCK,
                tp_size=1,
                stage_layers=[LAYERS],
                formats=[_PAGE],
                layers=[0] * LAYERS,
                names_digest="0" * 16,
            ),
        )
        return cluster.Register(
            instance_id=self.name,
            sidecar_incarnation=self.name,
            role=self._role,
            url=f"http://{self.name}.invalid:8000",
            peer_url=f"http://{self.name}.invalid:8001",
            status=cluster.InstanceStatus(
                state=types.INSTANCE_STATE_READY,
                engine=engine,
                models=[cluster.Model(name=MODEL, card_json=json.dumps(card))],
            ),
        )

    def heartbeat(self):
        return cluster.Heartbeat(active_legs=self._legs)

    def receive(self, message):
        match message.WhichOneof("kind"):
            case "command":
                self._handle_command(message.command)
            case "pairing":
                self._start_legs(message.pairing)
            case "transfer_ended" if message.transfer_ended.state == types.TRANSFER_STATE_COMPLETED:
                self._traffic.counts["completed"] += 1
            case "transfer_ended" | "refusal" | "prefill_leg":
                self._traffic.fail(f"{self.name} was told {message}")

    def control_lost(self):
        self._traffic.fail(f"{self.name} lost the control plane")

    # The gateway.

    def ask(self, intended):
        request_id = f"{random.getrandbits(128):032x}"
        system_prompt, own_keys = random.randrange(SYSTEM_PROMPTS), _keys(len(_ENDS) - _SHARED)
        self._requests[request_id] = Request(request_id, self, intended, system_prompt, own_keys)
        pair = _PAIR.pair
        pair.request_id = pair.client_request_id = request_id
        pair.traceparent = f"00-{request_id}-{request_id[:16]}-00"
        pair.prefix.keys[:] = _SYSTEM_KEYS[system_prompt] + own_keys
        self._send(_PAIR)

    def _start_legs(self, pairing):
        request, leg = self._requests.pop(pairing.request_id), pairing.prefill
        if pairing.local_reason:
            self._traffic.fail(f"a request ran on one engine: {pairing.local_reason}")
            return
        self._traffic.paired(request)
        request.transfer_id, request.lease_id = leg.transfer_id, leg.lease_id
        request.prefill = self._traffic.sidecars[leg.prefill]
        request.decode = self._traffic.sidecars[pairing.decode]
        request.decode.wait_for(request)
        request.prefill.announce(request)

    def end_prefill_leg(self, request):
        finished = _LEG_OVER.prefill_finished
        finished.transfer_id, finished.lease_id = request.transfer_id, request.lease_id
        self._send(_LEG_OVER)

    def end_request(self, request):
        _ANSWERED.request_finished.request_id = request.id
        self._send(_ANSWERED)
        self._traffic.counts["answered"] += 1

    # The prefill engine.

    def announce(self, request):
        self._legs += 1
        self._leases.add(request.lease_id)
        announced = _ANNOUNCED.report.chunk_announced
        announced.transfer_id, announced.lease_id = request.transfer_id, request.lease_id
        self._send(_ANNOUNCED)
        self._report_usage()

    def end_prefill(self, request):
        self._legs -= 1
        self._send(self._cache.add(request))
        request.gateway.end_prefill_leg(request)

    # The decode engine.

    def wait_for(self, request):
        self._legs += 1
        self._loads[request.transfer_id] = request
        _WAITING.report.load_waiting.transfer_id = request.transfer_id
        self._send(_WAITING)

    def _reserve(self, request):
        _RESERVED.report.load_reserved.transfer_id = request.transfer_id
        self._send(_RESERVED)
        self._later(PREFILL_SECONDS, self._end_load, request)

    def _end_load(self, request):
        request.prefill.end_prefill(request)
        del self._loads[request.transfer_id]
        _ARRIVED.report.chunk_arrived.transfer_id = request.transfer_id
        _LOADED.report.load_finished.transfer_id = request.transfer_id
        self._send(_ARRIVED)
        self._send(_LOADED)
        self._later(STEP_SECONDS, self._end_first_step, request)

    def _end_first_step(self, request):
        self._send(self._cache.add(request))
        self._later(DECODE_SECONDS, self._end_decode, request)

    def _end_decode(self, request):
        self._legs -= 1
        request.gateway.end_request(request)

    # Either engine.

    def _handle_command(self, command):
        match command.WhichOneof("kind"):
            case "pull_order":
                self._reserve(self._loads[command.pull_order.transfer_id])
            case "release" if command.release.lease_id in self._leases:
                self._leases.remove(command.release.lease_id)
                self._report_usage()
                self._traffic.released()
            case "resync":
                self._traffic.counts["resyncs"] += 1
                self._send(self._cache.describe())

    def _report_usage(self):
        self._measure(_USAGE.report.usage)
        self._send(_USAGE)

    def _report_holdings(self):
        self._later(self.link.timings.heartbeat_interval, self._report_holdings)
        state = (self._legs, self._cache.sequence)
        if self.link.joined and (self._leases or self._loads or state != self._last_holdings):
            self._last_holdings = state
            message = cluster.JoinRequest()
            holdings = message.report.holdings
            holdings.lease_ids.extend(self._leases)
            holdings.load_progress.update(dict.fromkeys(self._loads, 1))
            holdings.cache_sequence = self._cache.sequence
            self._measure(holdings.usage)
            self._send(message)

    def _measure(self, usage):
        usage.pinned_blocks = len(self._leases) * _BLOCKS
        usage.free_blocks = max(0, POOL - max(self._legs, len(self._leases)) * _BLOCKS)
