"""The class that vLLM loads: each of its hooks, handed to the half that it belongs to."""

import functools
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, Self, TypeVar, cast

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.parallel_state import get_tp_group
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvrelay.v1.types_pb2 import Engine, Rank
from kvrelay_connector.caches import map_caches
from kvrelay_connector.compatibility import check_supported, fingerprint
from kvrelay_connector.listener import open_listener
from kvrelay_connector.messages import Instruction, Result, Settled
from kvrelay_connector.scheduler.half import SchedulerHalf
from kvrelay_connector.worker.half import WorkerHalf
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.engine_config import ConnectorConfig

logger = logging.getLogger("vllm.kvrelay")

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class RankReady(base.KVConnectorHandshakeMetadata):
    rank: Rank
    incarnation: str
    fingerprint: dict[str, str]


@dataclass
class StepInstructions(base.KVConnectorMetadata):
    instructions: list[Instruction]


@dataclass
class StepResults(base.KVConnectorWorkerMetadata):
    results: list[Result]

    def aggregate(self, other: base.KVConnectorWorkerMetadata) -> Self:
        assert isinstance(other, StepResults)
        return type(self)(self.results + other.results)


def contained(otherwise: Any = None) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """An exception in a hook would stop the engine and all of its requests. A fault of ours
    should cost one transfer, which its deadlines then end. Start-up hooks are left to raise."""

    def decorate(hook: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(hook)
        def run(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return hook(*args, **kwargs)
            except Exception:
                logger.exception("kvrelay's %s failed", hook.__name__)
                return cast(T, otherwise)

        return run

    return decorate


class KvRelayConnector(base.KVConnectorBase_V1):
    _scheduler: SchedulerHalf
    _worker: WorkerHalf

    def __init__(
        self, vllm_config: VllmConfig, role: base.KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_supported(vllm_config, kv_cache_config)
        self._config = ConnectorConfig.parse(self._kv_transfer_config.kv_connector_extra_config)
        self._block_size = kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
        self._close: Callable[[], None] = lambda: None
        self._results: list[Result] = []

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # Leases keep announced blocks through a preemption.

    def shutdown(self) -> None:
        self._close()

    # Start-up, in this order: each worker, then the scheduler.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        layers = map_caches(kv_caches, self._kv_cache_config.num_blocks)
        self._layer_index = {name: index for index, name in enumerate(layers)}
        tp_rank = get_tp_group().rank_in_group
        credentials = ClusterCredentials.from_env()
        listener, address = open_listener(self._config, credentials, tp_rank)
        incarnation = get_tp_group().broadcast_object(secrets.token_hex(8))
        self._worker = WorkerHalf(
            list(layers.values()),
            listener,
            credentials,
            incarnation=incarnation,
            tp_rank=tp_rank,
            block_size=self._block_size,
        )
        self._close = self._worker.close
        fields = fingerprint(
            self._vllm_config, self._kv_cache_config, kv_caches[next(iter(layers))]
        )
        self._ready = RankReady(Rank(tp=tp_rank, address=str(address)), incarnation, fields)

    def get_handshake_metadata(self) -> RankReady:
        return self._ready

    def bind_gpu_block_pool(self, gpu_block_pool: BlockPool) -> None:
        self._pool = gpu_block_pool

    def set_xfer_handshake_metadata(self, metadata: dict[int, Any]) -> None:
        ranks: list[RankReady] = [metadata[tp_rank] for tp_rank in sorted(metadata)]
        engine = Engine(
            incarnation=ranks[0].incarnation,
            fingerprint=ranks[0].fingerprint,
            ranks=[ready.rank for ready in ranks],
            block_size=self._block_size,
            total_blocks=self._pool.get_num_free_blocks(),
            transports=["tcp"],
        )
        self._scheduler = SchedulerHalf(self._config.sidecar, engine, self._pool)
        self._close = self._scheduler.close

    # The scheduler's hooks, in the order of a request's life.

    @contained()
    def on_new_request(self, request: Request) -> None:
        self._scheduler.add(request)

    @contained(otherwise=(0, False))
    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.custody.match(request.request_id, num_computed_tokens)
        return tokens, bool(tokens)

    @contained()
    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if num_external_tokens:
            self._scheduler.reserve(request, blocks.get_block_ids()[0])

    @contained(otherwise=StepInstructions([]))
    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepInstructions:
        self._scheduler.prepare_step(scheduler_output)
        return StepInstructions(self._scheduler.plan_step())

    @contained()
    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if isinstance(step := connector_output.kv_connector_worker_meta, StepResults):
            self._scheduler.record(step.results)

    @contained(otherwise=(False, None))
    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._scheduler.finish(request)
        # A lease has its own references, so vLLM need not delay freeing the request's.
        return False, None

    def has_pending_push_work(self) -> bool:
        # Nothing can wake an idle engine, and only its thread may unpin.
        return self._scheduler.custody.busy

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.custody.should_wait_for_blocks

    # The workers' hooks, in the order of a step.

    @contained()
    def bind_connector_metadata(self, connector_metadata: base.KVConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        assert isinstance(connector_metadata, StepInstructions)
        self._worker.follow(connector_metadata.instructions)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its load has settled, so no layer has to wait."""

    @contained()
    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        if (index := self._layer_index.get(layer_name)) is not None:
            self._worker.publisher.layer_computed(index)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """vLLM calls this after the forward pass. Pulls began before it, with the metadata."""

    @contained()
    def wait_for_save(self) -> None:
        self._worker.publisher.finish_step()

    @contained(otherwise=(None, None))
    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str] | None, set[str] | None]:
        # One snapshot serves this hook and the next two, which must agree.
        self._results = self._worker.puller.take_results()
        return None, {settled.request_id for settled in self._settled()}

    def get_block_ids_with_load_errors(self) -> set[int]:
        return {block for settled in self._settled() for block in settled.missing_block_ids}

    def build_connector_worker_meta(self) -> StepResults | None:
        results, self._results = self._results, []
        return StepResults(results) if results else None

    def _settled(self) -> list[Settled]:
        return [result for result in self._results if isinstance(result, Settled)]
