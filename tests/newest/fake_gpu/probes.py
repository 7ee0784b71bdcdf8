"""What tests can ask of an engine on the fake GPU. Each answer is plain data."""

import contextlib
import copy
import functools
import json
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends import utils as backends
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.worker import utils as worker_utils
from vllm.v1.worker import workspace
from vllm.v1.worker.gpu import attn_utils

from kvrelay.v1.types_pb2 import Engine
from kvrelay_connector.adapter.compatibility import check_supported
from kvrelay_connector.adapter.fingerprint import fingerprint
from kvrelay_connector.adapter.sharding import layer_specs
from kvrelay_connector.adapter.vllm_versions import cache_groups
from kvrelay_connector.layout.read_plan import topology_of
from kvrelay_connector.memory.tensors import map_caches
from kvrelay_core.engine_config import ConnectorConfig
from tests.connector import stepped
from tests.connector.chains import Chain
from tests.connector.transfers import Transfer, fresh
from tests.newest.fake_gpu.hardware import OnMeta
from tests.newest.fake_gpu.models import MODELS, STEP_TOKENS

BLOCKS, STEPPED_BLOCKS = 8, 1024


def settings(transfer, environment=None, **flags):
    """What vLLM decides for Llama, given the JSON of `--kv-transfer-config` or None."""
    with mock.patch.dict(os.environ, environment or {}):
        config = _configure("llama", transfer, **flags)
    return SimpleNamespace(
        graph_mode=config.compilation_config.cudagraph_mode.name,
        extensible_cache=config.cache_config.enable_extensible_kv_cache,
    )


def engine(transfer, model, tp=1, **flags):
    """The engine as its connector would describe it, and where its first rank keeps its cache."""
    config = _configure(model, transfer, tensor_parallel_size=tp, **flags)
    plan, _ = _plan(config, BLOCKS)
    tensors, groups = _allocate(config, plan), cache_groups(config, plan)
    check_supported(config, groups)
    specs = layer_specs(config, groups)
    cache = map_caches(tensors, specs, BLOCKS, tp).map.description
    described = Engine(
        fingerprint=fingerprint(config, plan, tensors), topology=topology_of([cache])
    )
    return described.SerializeToString(), cache.SerializeToString()


def transfers(model, lengths, tp=1, **flags):
    """Run prompts of these lengths between two stepped engines that have this model's real cache,
    then the last one's next turn, a cut transfer and a loan. The toy model checks every byte."""
    limits = {"max_num_batched_tokens": STEP_TOKENS, "max_num_seqs": 4}
    transfer = ConnectorConfig().kv_transfer_config()
    config = _configure(model, transfer, tensor_parallel_size=tp, **limits | flags)
    plan, shared = _plan(config, STEPPED_BLOCKS)
    with contextlib.ExitStack() as stack:
        p, d, other = (
            stack.enter_context(
                contextlib.closing(
                    stepped.Engine(config, [plan], shared, functools.partial(_allocate, config))
                )
            )
            for _ in range(3)
        )
        prompts = [fresh(length) for length in lengths]
        whole = [Transfer(p, d, prompt) for prompt in prompts]
        layers = config.compilation_config.static_forward_context
        next_turn = prompts[-1] + fresh(STEP_TOKENS)
        return SimpleNamespace(
            accounts=[(*it.account, it.computed_on_decode) for it in whole],
            next_turn=Transfer(p, d, next_turn).account,
            cut=Transfer(p, d, fresh(lengths[-1]), cut=whole[-1].chunks[0].end_token).account,
            lent=Chain(d, other, prompt=next_turn + fresh(STEP_TOKENS)).lent,
            watched=[name for name, it in layers.items() if getattr(it, "_forward_pre_hooks", ())],
            groups=[group.shape for group in cache_groups(config, plan)],
        )


def _configure(model, transfer, **flags):
    return EngineArgs(
        model=_saved(model),
        skip_tokenizer_init=True,
        load_format="dummy",
        max_model_len=8192,
        kv_transfer_config=transfer and KVTransferConfig(**json.loads(transfer)),
        **flags,
    ).create_engine_config(UsageContext.OPENAI_API_SERVER)


@functools.cache
def _saved(model):
    folder = Path(model).resolve()
    folder.mkdir()
    common = {"dtype": "bfloat16", "max_position_embeddings": 8192}
    (folder / "config.json").write_text(json.dumps(common | MODELS[model]))
    return str(folder)


def _build_model(config):
    """As the first rank does. Its layers enter themselves in the configuration."""

    def group(size):
        first = {"rank": 0, "rank_in_group": 0, "is_first_rank": True, "is_last_rank": True}
        return mock.MagicMock(world_size=size, **first)

    workspace.init_workspace_manager(torch.device("meta"))
    parallel_state._TP = parallel_state._EP = group(config.parallel_config.tensor_parallel_size)
    for name in ("_PP", "_DP", "_DCP", "_PCP", "_WORLD"):
        setattr(parallel_state, name, group(1))
    with (
        set_default_torch_dtype(config.model_config.dtype),
        torch.device("meta"),
        OnMeta(),
        mock.patch("torch.compile", lambda function=None, **_: function or (lambda it: it)),
    ):
        initialize_model(config)
    for layer in config.compilation_config.static_forward_context.values():
        for scale in filter(functools.partial(hasattr, layer), ("_k_scale", "_v_scale")):
            setattr(layer, scale, torch.tensor(1.0))  # As if loaded, since a connector reads them.


def _plan(config, blocks):
    with set_current_vllm_config(config):
        _build_model(config)
        return _plan_cache(config, blocks)


def _plan_cache(config, blocks):
    """As `EngineCore._initialize_kv_caches` does: a worker's plan, and the scheduler's."""
    current_platform.update_block_size_for_backend(config)
    layers = attn_utils.get_kv_cache_layer_configs(config)
    if size := planning.resolve_mamba_block_size(config, [layers]):
        config.cache_config.mamba_block_size = size
        layers = attn_utils.get_kv_cache_layer_configs(config)
    supported = backends.get_supported_kv_cache_layouts(get_current_attn_backends(config))
    layout = backends.resolve_kv_cache_layout(
        config, [[layout.name for layout in supported]], layers.values()
    )
    groups = planning.get_global_kv_cache_groups(config, [layers])
    config.cache_config.num_gpu_blocks = config.cache_config.num_gpu_blocks_override = blocks
    # A few blocks will do, though they would not hold the longest request.
    with mock.patch.object(planning, "_check_enough_kv_cache_memory"):
        shared, [plan] = planning.plan_kv_cache(config, [layers], [1 << 40], groups)
    plan.kv_cache_layout = layout.name
    return plan, shared


def _allocate(config, plan):
    host = torch.device("cpu")
    with (
        set_current_vllm_config(config),
        mock.patch.object(worker_utils.AttentionGroup, "create_metadata_builders"),
        mock.patch.object(attn_utils, "get_attn_cg_support"),
    ):
        *_, kernel_block_sizes = attn_utils.init_attn_backend(copy.deepcopy(plan), config, host)
    layout = config.cache_config.get_resolved_kv_cache_layout()
    untouched = functools.partial(torch.empty, dtype=torch.int8)
    return worker_utils.allocate_kv_cache(plan, host, layout, kernel_block_sizes, untouched)
