"""Translates between vLLM's scheduler and its leases and loads."""

import functools
import secrets
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.messages import Instruction, Result
from kvrelay_connector.scheduler.custody import Custody
from kvrelay_connector.scheduler.link import SidecarLink
from kvrelay_connector.scheduler.prompt import Prompt
from kvrelay_connector.weights import sample_weights
from kvrelay_core.credentials import CLUSTER_TOKEN, Token
from kvrelay_core.engine_config import Ticket


class _EnginePool:
    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool

    def pin(self, block_ids: Sequence[int]) -> None:
        self._pool.touch([self._pool.blocks[block_id] for block_id in block_ids])

    def unpin(self, block_ids: Sequence[int]) -> None:
        self._pool.free_blocks(self._pool.blocks[block_id] for block_id in block_ids)

    def free(self) -> int:
        return self._pool.get_num_free_blocks()


class SchedulerHalf:
    def __init__(self, sidecar: str, engine: types.Engine, pool: BlockPool) -> None:
        self.custody = Custody(_EnginePool(pool), engine.block_size, len(engine.ranks))
        self._caches_prefixes = pool.enable_caching
        self._legs: dict[str, Request] = {}
        token = Token.from_env(CLUSTER_TOKEN)
        self._link = SidecarLink(sidecar, token, engine, self.custody.holdings)

    def add(self, request: Request) -> None:
        ticket = Ticket.from_params(request.kv_transfer_params)
        if ticket is None:
            return
        self._legs[request.request_id] = request
        self.custody.pulse = self._link.pulse
        self.custody.admit(time.monotonic(), request.request_id, ticket, _prompt(request))
        if request.skip_reading_prefix_cache:
            detail = "the request bypasses the prefix cache"
            failure = types.Failure(reason=types.FAILURE_REASON_NOT_TRANSFERABLE, detail=detail)
            self.custody.loads.stop(ticket.transfer_id, failure)

    def reserve(self, request: Request, block_ids: Sequence[int]) -> None:
        self.custody.loads.reserve(request.request_id, block_ids)
        # vLLM would tell the client that the pulled tokens were cached, though someone computed
        # them for this very request. Correcting that here corrects it on every route.
        if stats := request.prefill_stats:
            stats.num_cached_tokens = stats.num_local_cached_tokens

    def finish(self, request: Request) -> None:
        if self._legs.pop(request.request_id, None) is not None:
            self.custody.request_finished(request.request_id)
            self._link.send(self.custody.take_reports())

    def prepare_step(self, step: SchedulerOutput) -> None:
        now = time.monotonic()
        self.custody.pulse = self._link.pulse
        for received in self._link.receive():
            self.custody.obey(received.time, received.command)
        if self._link.attached:
            self.custody.expire(now)
        else:
            self.custody.expire_all()

        if not self._caches_prefixes:
            # It would resume in a second copy of its blocks, and wait for room behind its own pins.
            for request_id in step.preempted_req_ids or ():
                self.custody.leases.cut_short(request_id, "preempted")

        tables = step.kv_connector_block_state
        for request_id in self.custody.leases.growing_requests:
            if tables and (groups := tables.get_block_ids(request_id)):
                computed = self._legs[request_id].num_computed_tokens
                computed += step.num_scheduled_tokens[request_id]
                self.custody.leases.announce(request_id, computed, groups[0])

    def plan_step(self) -> list[Instruction]:
        instructions = self.custody.plan_step()
        self._link.send(self.custody.take_reports())
        return instructions

    def record(self, results: Iterable[Result]) -> None:
        for result in results:
            self.custody.loads.record(result)
        self._link.send(self.custody.take_reports())

    def close(self) -> None:
        self._link.close()


def _prompt(request: Request) -> Prompt:
    if request.prompt_token_ids is None or request.prompt_embeds is not None:
        # Embeddings have no cheap identity, so they get one that no other engine can match.
        return Prompt(request.num_prompt_tokens, secrets.token_bytes(32))
    lora = request.lora_request
    return Prompt.of(
        request.prompt_token_ids,
        adapter=_adapter(lora.lora_int_id, lora.lora_path) if lora else None,
        cache_salt=request.cache_salt,
        media=[feature.identifier for feature in request.mm_features],
    )


@functools.lru_cache(maxsize=4096)
def _adapter(number: int, path: str) -> str:
    """One name can stand for different weights on two engines, as in a rolling update.

    vLLM numbers each loading, so a folder is read again whenever vLLM has been told to.
    """
    return sample_weights(Path(path)) if Path(path).is_dir() else path
