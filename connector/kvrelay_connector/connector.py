"""The classes that vLLM loads.

`KvRelayConnector` passes each hook on to the connector's scheduler or worker. `MultiConnector` runs
it beside the connectors of host and disk tiers.
"""

import functools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn, ParamSpec, Self, TypeVar, cast

# This import comes first, so that a vLLM that lacks the others is refused with a clear message.
from kvrelay_connector.adapter.vllm_versions import (
    NewerHooks,
    cache_groups,
    chunk_alignment,
    refuse_if_lacking,
    warn_if_untested,
)

# isort: split
import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_events import AllBlocksCleared, KVCacheEvent
from vllm.distributed.kv_transfer.kv_connector.v1 import base, multi_connector
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvrelay_connector.adapter.compatibility import (
    check_children,
    check_supported,
    refuse_replacement,
)
from kvrelay_connector.adapter.endings import Endings
from kvrelay_connector.adapter.grammars import Grammars
from kvrelay_connector.adapter.kv_role import ask_to_defer_frees, warn_of_forced_embeddings
from kvrelay_connector.adapter.offloading import Offloaders, publishes_events, with_events
from kvrelay_connector.adapter.pacing import Pacing
from kvrelay_connector.adapter.scheduler import ConnectorScheduler, start_loads_while_full
from kvrelay_connector.adapter.startup import RankHandshake, describe_engine, start_worker
from kvrelay_connector.adapter.tiers import OURS, Tiers
from kvrelay_connector.adapter.untested import changed_hooks
from kvrelay_connector.layout.groups import Groups
from kvrelay_connector.state.messages import Copied, Instruction, Progress, Result, Settled
from kvrelay_connector.transport.registry import TRANSPORTS
from kvrelay_connector.worker.connector_worker import ConnectorWorker
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.engine_config import ConnectorConfig

logger = logging.getLogger("vllm.kvrelay")

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class StepInstructions(base.KVConnectorMetadata):
    """What vLLM carries from the scheduler to every worker with a step."""

    instructions: list[Instruction]
    is_empty: bool = False
    """Whether the step has nothing to compute, and nothing to tell the workers."""


@dataclass
class StepResults(base.KVConnectorWorkerMetadata):
    """What vLLM carries back from the workers with a step's output."""

    results: list[Result]

    def aggregate(self, other: base.KVConnectorWorkerMetadata) -> Self:
        assert isinstance(other, StepResults)
        return type(self)(self.results + other.results)


def log_exceptions(otherwise: Any = None) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a hook log an exception and return `otherwise`.

    An exception in a hook would stop the engine and all of its requests. A fault in kvrelay should
    cost one transfer, which its deadlines then end. Start-up hooks are left to raise.
    """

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


class KvRelayConnector(NewerHooks, base.KVConnectorBase_V1, base.SupportsHMA):
    """vLLM makes one of these for its scheduler and one for each worker. An instance has either
    `_scheduler` or `_worker`, once the start-up hooks have run."""

    _scheduler: ConnectorScheduler
    _worker: ConnectorWorker

    def __init__(
        self, vllm_config: VllmConfig, role: base.KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        groups = cache_groups(vllm_config, kv_cache_config)
        check_supported(vllm_config, groups)
        self._groups = Groups(group.shape for group in groups)
        self._config = ConnectorConfig.parse(self._kv_transfer_config.kv_connector_extra_config)
        TRANSPORTS[self._config.transport].check(self._config, ClusterCredentials.from_env())
        self._grammars = Grammars(vllm_config)
        self._close: Callable[[], None] = lambda: None
        self._before_siblings_plan: Callable[[list[Instruction]], None] | None = None
        """`MultiConnector` sets this, to be shown each step's instructions."""
        self._unreported: list[Result] = []
        self._settled: list[Settled | Copied] = []
        if role is base.KVConnectorRole.SCHEDULER:
            warn_of_forced_embeddings(vllm_config)
            start_loads_while_full(vllm_config.scheduler_config)
            self._restore_role = ask_to_defer_frees(self._kv_transfer_config)

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        # A full graph skips the layers' hooks, and `wait_for_save` then publishes all layers at
        # once. That loses no overlap, because vLLM keeps full graphs for steps that only decode.
        return False

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        # With heads outside tokens, a rank's share of a block is one range of bytes, and not one
        # for each token. MLA has a single head. VLLM_KV_CACHE_LAYOUT overrides this preference.
        return None if vllm_config.model_config.use_mla else "LBHNC"

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # Leases keep announced blocks through a preemption.

    @property
    def has_unordered_loads(self) -> bool:
        return True  # Pulls write from threads of their own, whatever the engine's kv_role.

    @property
    def supports_transfer_polling(self) -> bool:
        return True  # A load that settles during a step is then reported with that step's output.

    def shutdown(self) -> None:
        self._close()

    # The start-up hooks. vLLM calls each worker's first, and then the scheduler's.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker, self._handshake, self._layers = start_worker(
            self._vllm_config, self._kv_cache_config, kv_caches, self._config
        )
        self._close = self._worker.close

    def get_handshake_metadata(self) -> RankHandshake:
        return self._handshake

    def bind_gpu_block_pool(self, gpu_block_pool: BlockPool) -> None:
        self._pool = gpu_block_pool
        self._restore_role()

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        ranks = [metadata[place] for place in sorted(metadata)]
        blocks = self._pool.get_num_free_blocks()
        has_tier = self._before_siblings_plan is not None
        engine = describe_engine(
            self._vllm_config, self._config, self._groups, ranks, blocks, has_tier
        )
        pacing = Pacing(self._vllm_config, chunk_alignment(self._kv_cache_config))
        endings = Endings(self._vllm_config, self._groups, self._pool.hash_block_size)
        self._scheduler = ConnectorScheduler(
            self._config.sidecar, engine, self._groups, self._pool, pacing, endings
        )
        self._close = self._scheduler.close

    # The scheduler's hooks, in the order of a request's life.

    @log_exceptions()
    def on_new_request(self, request: Request) -> None:
        self._scheduler.add(request)

    @log_exceptions(otherwise=False)
    def may_load_async(self, request: Request) -> bool:
        return self._scheduler.may_load(request)

    @log_exceptions(otherwise=(0, False))
    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._tokens_to_pull(request, num_computed_tokens)
        if tokens is None or not self._scheduler.admits(request, num_computed_tokens, tokens):
            return None, False
        is_synchronous = self._scheduler.transfers.loads.is_synchronous(request.request_id)
        return tokens, bool(tokens) and not is_synchronous

    @log_exceptions(otherwise=0)
    def _tokens_to_pull(self, request: Request, cached_tokens: int) -> int | None:
        self._grammars.catch_up(request)
        return self._scheduler.match(request, cached_tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return tuple(self._scheduler.transfers.loads.groups_filled(request.request_id))

    @log_exceptions()
    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if num_external_tokens:
            self._scheduler.reserve(request, blocks.get_block_ids())
        else:
            self._scheduler.scheduled(request)

    @log_exceptions(otherwise=StepInstructions([]))
    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepInstructions:
        self._pace(scheduler_output)
        self._scheduler.prepare_step(scheduler_output)
        instructions = self._scheduler.plan_step(scheduler_output)
        if self._before_siblings_plan:
            self._before_siblings_plan(instructions)
        is_empty = not (instructions or scheduler_output.total_num_scheduled_tokens)
        return StepInstructions(instructions, is_empty)

    @log_exceptions()
    def _pace(self, step: SchedulerOutput) -> None:
        self._scheduler.pace(step)

    @log_exceptions()
    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.loads_ended(connector_output.finished_recving or ())
        if isinstance(step := connector_output.kv_connector_worker_meta, StepResults):
            self._scheduler.record(step.results)

    @log_exceptions(otherwise=())
    def take_events(self) -> Iterable[KVCacheEvent]:
        """There are none, but this is the one hook that vLLM calls after every step's output."""
        self._scheduler.end_step()
        return ()

    @log_exceptions(otherwise=(False, None))
    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._scheduler.finish(request)
        # A lease has its own references, so vLLM need not delay freeing the request's.
        return False, None

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        """vLLM calls this instead, if a sibling can deal with only one KV cache group."""
        return self.request_finished_all_groups(request, (block_ids,))

    def has_pending_push_work(self) -> bool:
        # Only the engine's thread may unpin blocks, and nothing can wake it once it is idle.
        return self._scheduler.keeps_engine_awake()

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.transfers.should_wait_for_blocks

    # The workers' hooks, in the order of a step.

    @log_exceptions()
    def bind_connector_metadata(self, connector_metadata: base.KVConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        assert isinstance(connector_metadata, StepInstructions)
        # With speculation, only the last pipeline stage is told that its step has ended. A step
        # left open would take the next one's grants, with its layers already marked as computed.
        self.wait_for_save()
        self._worker.apply(connector_metadata.instructions)
        if connector_metadata.is_empty and self._vllm_config.device_config.device_type == "cpu":
            # An empty step every millisecond would take a quarter of a core from other engines.
            self._worker.puller.nap()

    @log_exceptions()
    def wait_for_layer_load(self, layer_name: str) -> None:
        """Only a stripe waits here. Any other request runs once its load has settled."""
        self._layers.layer_begins(layer_name)

    @log_exceptions()
    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        self._layers.layer_ends(layer_name)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """vLLM calls this after the forward pass. Pulls began before it, with the metadata."""

    @log_exceptions()
    def wait_for_save(self) -> None:
        self._worker.finish_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> base.KVConnectorTransferResults:
        # vLLM may poll this hook and the next many times a step, but it asks for the metadata only
        # once a load has settled or the step has ended. So results accumulate until then, while
        # each settled load is named by just one call.
        results = self._take_results() or []
        pulled = [it for it in results if isinstance(it, Settled) and not it.is_synchronous]
        settled = self._settled = [*pulled, *self._worker.copier.take_results()]
        self._unreported += [
            result
            for result in results
            if not (isinstance(result, Progress) and result in self._unreported)
        ]
        # vLLM discards the whole of a failed load, so a usable prefix is reported by block instead.
        failed = [] if self._groups.keeps_prefix else [s for s in settled if s.missing_block_ids]
        return base.KVConnectorTransferResults(
            finished_recving={load.request_id for load in settled},
            failed_recving={load.request_id for load in failed},
        )

    def get_block_ids_with_load_errors(self) -> set[int]:
        if not self._groups.keeps_prefix:
            return set()
        return {block for settled in self._settled for block in settled.missing_block_ids}

    def build_connector_worker_meta(self) -> StepResults | None:
        results, self._unreported = self._unreported, []
        return StepResults(results) if results else None

    @log_exceptions()
    def _take_results(self) -> list[Result] | None:
        return self._worker.puller.take_results()


class MultiConnector(multi_connector.MultiConnector):
    """kvrelay's connector and then its siblings: see `adapter/tiers.py`.

    It must have this name, by which vLLM knows to look at the children's settings. kvrelay's comes
    first, since it may cut a request's prompt before the others read it.
    """

    _tiers: Tiers

    def __init__(
        self, vllm_config: VllmConfig, role: base.KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        transfer = vllm_config.kv_transfer_config
        assert transfer is not None
        check_children(transfer.kv_connector_extra_config)
        # vLLM reads the outer settings, and kvrelay's own connector is shown only a child's.
        check_supported(vllm_config, cache_groups(vllm_config, kv_cache_config))
        super().__init__(with_events(vllm_config), role, kv_cache_config)
        self._ours = cast(KvRelayConnector, self._connectors[OURS])
        self._offloaders = Offloaders(self._connectors)
        self._publishes_events = publishes_events(vllm_config)
        if role is base.KVConnectorRole.SCHEDULER:
            warn_of_forced_embeddings(vllm_config)
            self._restore_role = ask_to_defer_frees(transfer)
            self._ours._before_siblings_plan = self._offloaders.announce_writes

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        check_children(extra_config)  # On a GPU, vLLM asks this before it loads any weights.
        return super().requires_piecewise_for_cudagraph(extra_config)

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._restore_role()

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        if all(isinstance(handshake, RankHandshake) for handshake in metadata.values()):
            # Older releases keep only the first child's handshake, and would give it to all.
            self._ours.set_xfer_handshake_metadata_pp_aware(metadata)
        else:
            super().set_xfer_handshake_metadata_pp_aware(metadata)
        ours = self._ours
        self._tiers = Tiers(ours._scheduler, ours._tokens_to_pull, self._connectors[OURS + 1 :])

    @log_exceptions(otherwise=(0, False))
    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if (offer := self._tiers.choose(request, num_computed_tokens)) is None:
            return None, False
        self._requests_to_connector[request.request_id] = offer.loader
        return offer.tokens, bool(offer.tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if num_external_tokens and self._requests_to_connector[request.request_id] != OURS:
            self._note_tier_load(request, blocks)
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        super().update_connector_output(connector_output)
        self._ours._scheduler.counts.tier_answered(*connector_output.finished_recving or ())

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._tiers.forget(request.request_id)
        return super().request_finished_all_groups(request, block_ids)

    def take_events(self) -> Iterable[KVCacheEvent]:
        events = list(super().take_events())
        self._follow(events)
        return events if self._publishes_events else []

    def reset_cache(self) -> bool:
        self._follow([AllBlocksCleared()])
        return super().reset_cache()

    def handle_preemptions(self, kv_connector_metadata: base.KVConnectorMetadata) -> None:
        """A worker's first hook in each step."""
        super().handle_preemptions(kv_connector_metadata)
        assert isinstance(kv_connector_metadata, multi_connector.MultiKVConnectorMetadata)
        steps = kv_connector_metadata.metadata
        self._offloaders.await_copies(cast(StepInstructions, steps[OURS]).instructions, steps)

    @log_exceptions()
    def _note_tier_load(self, request: Request, blocks: KVCacheBlocks) -> None:
        self._ours._scheduler.loads_from_tier(request, blocks.get_block_ids())

    @log_exceptions()
    def _follow(self, events: list[KVCacheEvent]) -> None:
        if events:
            self._tiers.follow(events)


def __getattr__(name: str) -> NoReturn:
    """vLLM looks up the connector's class here by name, before it loads any weights."""
    refuse_replacement(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


refuse_if_lacking(changed_hooks(KvRelayConnector, base.KVConnectorBase_V1, base.SupportsHMA))
refuse_if_lacking(changed_hooks(MultiConnector, multi_connector.MultiConnector))
warn_if_untested()
