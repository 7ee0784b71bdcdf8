"""vLLM's own scheduler and the whole connector, around `toy_model.py`, stepped by hand.

The workers' hooks are called by `ActiveKVConnector`, the class that vLLM's GPU model runner uses.
"""

import copy
import functools
import inspect
import json
import time
from collections import deque
from types import SimpleNamespace
from unittest import mock

from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu import kv_connector as runner_side

from kvrelay_connector.adapter.layers import is_draft
from kvrelay_connector.adapter.vllm_versions import cache_groups
from kvrelay_connector.transport.sidecar_stream import SidecarLink
from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_core.timing import Timings
from tests.connector import cache_plans, offloading, toy_model
from tests.connector.families import BLOCK, FAMILIES
from tests.engines.models import tiny_model

SAMPLED = 9
MTP = ("mtp", "three-mtp-modules")


@functools.cache
def _config(speculation):
    transfer = KVTransferConfig(**json.loads(ConnectorConfig().kv_transfer_config()))
    model = tiny_model(speculation if speculation in MTP else "llama")
    drafts = {"draft_model": {"model": model}, "ngram": {"prompt_lookup_max": 3}}
    method = "mtp" if speculation in MTP else speculation
    speculative = {"method": method, "num_speculative_tokens": 3, **drafts.get(method, {})}
    check = current_platform.check_and_update_config
    # The makers' CPU platform insists on Triton, which no scheduler needs.
    lenient = mock.patch("vllm.triton_utils.HAS_TRITON", True)(check)
    with mock.patch.object(
        type(current_platform), "check_and_update_config", staticmethod(lenient)
    ):
        return EngineArgs(
            model=model,
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=4096,
            kv_transfer_config=transfer,
            speculative_config=speculation and speculative,
        ).create_engine_config()


def make_config(
    *, speculation=None, asynchronous=False, caching=True, block=BLOCK, pool=64, max_len=None
):
    config = copy.deepcopy(_config(speculation))
    scheduling, cache = config.scheduler_config, config.cache_config
    scheduling.async_scheduling = asynchronous
    scheduling.max_num_batched_tokens = scheduling.max_num_scheduled_tokens = 2 * BLOCK
    config.model_config.max_model_len = max_len or min(pool * block, 16 * BLOCK)
    cache.block_size, cache.enable_prefix_caching = block, caching
    cache.num_gpu_blocks = cache.num_gpu_blocks_override = pool + 1
    cache.mamba_block_size = block if caching else config.model_config.max_model_len
    cache.mamba_cache_mode = "align" if caching else "none"
    return config


class Link(SidecarLink):
    """The real link's handling of commands, with the test in place of the stream to a sidecar."""

    def __init__(self, _target, _token, engine, holdings, cached_keys, obey_at_once):
        self.attached, self.timings = True, Timings(lease_duration=600)
        self.engine, self.cached_keys, self.reports = engine, cached_keys, []
        self.heartbeat = holdings
        self._inbox, self._obey_at_once = deque(), obey_at_once

    def command(self, command):
        self._dispatch(command)

    def send(self, reports):
        self.reports.extend(reports)

    _enqueue = send

    def reported(self, kind):
        return [getattr(report, kind) for report in self.reports if report.HasField(kind)]

    def close(self):
        pass


class Worker:
    """Does with a step what vLLM's GPU model runner does, in the same order."""

    def __init__(self, config, caches, tensors, place, device):
        self._device, self.place = device, place
        parallel, (stage, rank) = config.parallel_config, place
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, caches)
        life = f"life of {id(device)}"
        line, shards = (
            SimpleNamespace(rank_in_group=index, world_size=size, broadcast_object=lambda _: life)
            for index, size in [
                (stage, parallel.pipeline_parallel_size),
                (rank, parallel.tensor_parallel_size),
            ]
        )
        known = {"vllm_config": config, "kv_cache_config": caches, "kv_caches_dict": tensors}
        wanted = inspect.signature(runner_side.ActiveKVConnector).parameters
        with (
            mock.patch("kvrelay_connector.adapter.startup.get_tp_group", lambda: shards),
            mock.patch("kvrelay_connector.adapter.startup.get_pp_group", lambda: line),
            mock.patch.object(runner_side, "get_kv_transfer_group", lambda: self.connector),
        ):
            self.hooks = runner_side.ActiveKVConnector(**{name: known.get(name) for name in wanted})
        layers = (
            toy_model.Layer(
                *(name, index, group.shape, tensors[name], caches.num_blocks),
                lookahead=config.num_prefill_lookahead_tokens * is_draft(config, name),
                rank=rank,
                interleave=parallel.cp_kv_cache_interleave_size,
            )
            for index, group in enumerate(cache_groups(config, caches))
            for name in group.specs
        )
        self._layers = sorted(layers, key=lambda it: (is_draft(config, it.name), it.name))

    def execute(self, step):
        """Run a step, and return a function that collects its output."""
        planned, hooks = step.planned, self.hooks
        if hasattr(hooks, "handle_preemptions"):
            hooks.handle_preemptions(planned)
        if not step.batch:
            # An empty output is shared, and the aggregator would write to it.
            output = copy.copy(hooks.no_forward(planned))
            return lambda: output

        hooks.pre_forward(planned)
        self._device.before_forward()
        self._forward(step)
        hooks.finish_forward()
        # Releases that poll add the transfers' results to an output only as it is collected.
        take_results = getattr(hooks, "transfer_results_taker", lambda: None)()
        output = cache_plans.runner_output(
            list(step.batch), step.sampled, hooks.post_forward(planned.finished_req_ids)
        )

        def collect():
            if take_results:
                take_results(output)
            return output

        return collect

    def _forward(self, step):
        # Some recurrent kernels save a checkpoint in the middle of a step, to a block of its own.
        checkpoints = getattr(step.planned, "mamba_prefill_checkpoints", None) or {}
        for layer in self._layers:
            if has_hooks := not layer.shape.is_state:
                self.connector.wait_for_layer_load(layer.name)
            for request_id, request in step.batch.items():
                layer.compute(request, checkpoints.get(layer.group, {}).get(request_id))
            if has_hooks:
                self.connector.save_kv_layer(layer.name, None, None)


def toy(family="full", *, stages=1, edit=lambda config: None, siblings=(), **options):
    """`Engine`'s arguments for one of `FAMILIES`. A `draft` is the kind of a draft's layer."""
    draft = options.pop("draft", "full")
    config = make_config(**options)
    if siblings:
        combined = ConnectorConfig().kv_transfer_config(siblings)
        config.kv_transfer_config = KVTransferConfig(**json.loads(combined))
    layers = {f"model.layers.{n}.attn": kind for n, kind in enumerate(FAMILIES[family])}
    if config.num_lookahead_tokens:
        layers["draft_model.model.layers.0.attn"] = draft
    config.parallel_config.pipeline_parallel_size = config.parallel_config.world_size = stages
    caches, shared = cache_plans.plan(config, layers, stages)
    edit(config)
    return config, caches, shared, functools.partial(cache_plans.allocate, config)


class Engine:
    def __init__(self, config, caches, shared, allocate):
        """`caches` are the pipeline stages' plans, and `allocate` makes a rank's tensors of one."""
        self.config, self.caches = config, caches
        self.device = offloading.Device()
        """It makes the copies to and from a host tier."""
        with offloading.copying_on(self.device):
            self.workers = [
                Worker(config, plan, allocate(plan), (stage, rank), self.device)
                for stage, plan in enumerate(caches)
                for rank in range(config.parallel_config.tensor_parallel_size)
            ]

        block_size, hash_size = kv_cache_utils.resolve_kv_cache_block_sizes(shared, config)
        kv_cache_utils.init_none_hash(sha256)
        lookahead = filter(None, [getattr(config, "num_hash_lookahead_tokens", 0)])
        self._hasher = kv_cache_utils.get_request_block_hasher(hash_size, sha256, *lookahead)
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            config, shared, StructuredOutputManager(config), block_size, hash_size
        )
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self._shake_hands()

        self.computed = {}
        """By request: the tokens of its prompt that this engine has computed."""
        self.cached_tokens = {}
        """By request: what its client would be told."""
        self._aggregator = KVOutputAggregator(len(self.workers))
        self._scheduled, self._launched = deque(), deque()

    def _shake_hands(self):
        ready = {it.place: it.connector.get_handshake_metadata() for it in self.workers}
        with mock.patch("kvrelay_connector.adapter.scheduler.SidecarLink", Link):
            self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(ready)
        ours = getattr(self.scheduler.connector, "_ours", self.scheduler.connector)
        self.link = ours._scheduler._link
        self.description = self.link.engine

    def add(self, name, tokens, max_tokens=1, params=None, **sampling):
        prompt = [7] * tokens if isinstance(tokens, int) else list(tokens)
        extra = {"kv_transfer_params": params}
        settings = SamplingParams(max_tokens=max_tokens, extra_args=extra, **sampling)
        self.scheduler.add_request(Request(name, prompt, settings, None, block_hasher=self._hasher))
        self.computed[name] = 0
        return self.scheduler.requests[name]

    def step(self):
        """Schedule a step, and return its instructions. With asynchronous scheduling, it is run
        only once the next has been scheduled, which is as late as a worker can be."""
        planned = self.schedule()
        if len(self._scheduled) > self.config.scheduler_config.async_scheduling:
            self.launch()
            self.collect()
        metadata = planned.kv_connector_metadata
        return getattr(metadata, "metadata", [metadata])[0].instructions

    def schedule(self):
        planned = self.scheduler.schedule()
        step = SimpleNamespace(planned=planned, batch={}, sampled=[])
        for name, count in planned.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            start, end = request.num_computed_tokens - count, request.num_computed_tokens
            tables = self.scheduler.kv_cache_manager.get_block_ids(name)
            [sampled] = request.sampling_params.allowed_token_ids or [SAMPLED]
            tags = toy_model.tags_of([*request.prompt_token_ids, sampled, *[SAMPLED] * (end + 8)])
            step.batch[name] = toy_model.Scheduled(
                *(tags, tables, start, end, request.num_prompt_tokens),
                max(self.config.num_prefill_lookahead_tokens - 1, 0),
                request.replay_start,
            )
            step.sampled.append([] if request.is_prefill_chunk else [sampled])
            self.computed[name] += max(0, min(end, request.num_prompt_tokens) - start)
        self._scheduled.append(step)
        return planned

    def launch(self):
        """Have the workers run the oldest step that they have not seen."""
        step = self._scheduled.popleft()
        self._launched.append((step.planned, [worker.execute(step) for worker in self.workers]))

    def collect(self):
        """Give the scheduler the oldest output that it has not seen, and return the answers."""
        planned, collectors = self._launched.popleft()
        output = self._aggregator.aggregate([collect() for collect in collectors])
        by_client = self.scheduler.update_from_output(planned, output)
        answers = [answer for client in by_client.values() for answer in client.outputs]
        for answer in answers:
            if answer.prefill_stats:
                self.cached_tokens[answer.request_id] = answer.prefill_stats.num_cached_tokens
        return answers

    def settle(self):
        """Run whatever has been scheduled."""
        while self._scheduled:
            self.launch()
        while self._launched:
            self.collect()

    def preempt(self, request):
        self.settle()
        self.scheduler.running.remove(request)
        self.scheduler._preempt_request(request, time.monotonic())

    @property
    def idle(self):
        return not self.scheduler.has_requests()

    @property
    def used_blocks(self):
        return self.description.total_blocks - self.pool.get_num_free_blocks()

    def close(self):
        for connector in (self.scheduler.connector, *(w.connector for w in self.workers)):
            connector.shutdown()
