"""Loads one shard of a model's experts, and runs vLLM's own kernel on it.

The whole model is built on the meta device, where weights take no memory and loading them reads
nothing. Only the shard's layers get real weights. That way the model's own loader can do the
loading, whatever its checkpoint looks like.
"""

import dataclasses
import gc
import logging
import tempfile
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, cast

import kvrelay_experts.vllm_surface  # noqa: F401  Reports what the imports below would miss.

# isort: split
import torch
from torch import nn
from vllm import ir
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

from kvrelay.v1.experts_pb2 import ExpertShard
from kvrelay_connector.adapter.fingerprint import model_fingerprint
from kvrelay_core.errors import SetupError
from kvrelay_experts.layers import META, PooledExperts, expert_layers
from kvrelay_experts.wire import Batch, LayerShape
from kvrelay_experts.worker.provenance import check_load_format, check_unchanged

log = logging.getLogger(__name__)

_building: ContextVar[tuple[ExpertShard, torch.device]] = ContextVar("building")
"""The shard that is being built, and its device. vLLM constructs the layers, so they cannot be
passed these as arguments."""


class ShardExperts(PooledExperts):
    """vLLM's expert layer, with real weights only if it is in the shard that is being built."""

    def __init__(
        self, name: str, dtype: torch.dtype, moe: FusedMoEConfig, *args: Any, **kwargs: Any
    ) -> None:
        shard, device = _building.get()
        device = device if name in shard.layers else META
        super().__init__(device, name, dtype, _sliced(moe, shard), *args, **kwargs)


class LoadedShard:
    """A shard's layers, ready to compute.

    Only one thread may compute at a time: the CPU kernel has one scratch buffer per process.
    """

    def __init__(self, config: VllmConfig, layers: dict[str, ShardExperts]) -> None:
        self._context = create_forward_context(None, config)
        self._device = config.device_config.device
        self._layers = layers
        self.max_tokens: int = config.scheduler_config.max_num_batched_tokens
        self.shapes = {name: _shape(layer) for name, layer in layers.items()}
        self.weight_bytes = sum(
            weight.nbytes
            for layer in layers.values()
            for weight in layer.parameters()
            if not weight.is_meta
        )

    def compute(self, name: str, batch: Batch) -> torch.Tensor:
        layer, device = self._layers[name], self._device
        hidden, width = batch.hidden.to(device), batch.hidden.shape[1]
        if padding := layer.moe_config.hidden_dim - width:  # Some quantized kernels round up.
            hidden = nn.functional.pad(hidden, (0, padding))
        ids = batch.ids.to(device, layer.quant_method.topk_indices_dtype)
        with override_forward_context(self._context):
            output = layer.forward_modular(hidden, batch.weights.to(device), ids)
        assert isinstance(output, torch.Tensor)
        return (output[:, :width].contiguous() if padding else output).cpu()


class Model:
    """A model's configuration and the names of its expert layers. It holds no weights."""

    def __init__(self, name: str, arguments: Sequence[str], stages: int, slices: int) -> None:
        self._config = _configure(name, arguments)
        self._stages, self._slices = stages, slices
        # vLLM has resolved both by now, though their types still allow "auto".
        self._dtype = cast(torch.dtype, self._config.model_config.dtype)
        self._device = cast(torch.device, self._config.device_config.device)
        _start_runtime(self._config, self._device)
        layers = expert_layers(self._build(ExpertShard(slices=slices)), ShardExperts)
        if stages > len(layers):
            raise SetupError(
                f"--pipeline-parallel-size is {stages}, and the model has "
                f"{len(layers)} expert layers"
            )
        for layer in layers.values():
            _check_servable(layer)
        self._names = list(layers)
        self.fingerprint = model_fingerprint(self._config)

    def shard(self, index: int) -> ExpertShard:
        """The layers and the slice of shard `index`. Shards are numbered by stage, then slice."""
        stage, part = divmod(index, self._slices)
        start, end = (len(self._names) * n // self._stages for n in (stage, stage + 1))
        layers = self._names[start:end]
        return ExpertShard(index=index, layers=layers, slice=part, slices=self._slices)

    def load(self, shard: ExpertShard) -> LoadedShard:
        config = self._config
        model = self._build(shard)
        layers = expert_layers(model, ShardExperts)
        held = {name: layers[name] for name in shard.layers}
        with set_current_vllm_config(config), set_default_torch_dtype(self._dtype):
            get_model_loader(config.load_config).load_weights(model, config.model_config)
            check_unchanged(self.fingerprint["weights"], model_fingerprint(config)["weights"])
            for layer in held.values():
                layer.quant_method.process_weights_after_loading(layer)
                layer._ensure_moe_quant_config_init()
        return LoadedShard(config, held)

    def _build(self, shard: ExpertShard) -> nn.Module:
        config = self._config
        # Layers register in these by name, which would keep an earlier shard in memory.
        config.compilation_config.static_forward_context.clear()
        config.compilation_config.static_all_moe_layers.clear()
        gc.collect()
        _building.set((shard, self._device))
        with set_default_torch_dtype(self._dtype), META:
            return cast(nn.Module, initialize_model(config))


class _Parser(FlexibleArgumentParser):
    """Parses an engine's arguments as vLLM does, but ignores those of its API server."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        parsed, unknown = super().parse_known_args(args, namespace)  # type: ignore[no-untyped-call]
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("--")]:
            log.warning("ignoring %s, which a worker has no use for", ", ".join(flags))
        return parsed, []


def _configure(name: str, arguments: Sequence[str]) -> VllmConfig:
    parser = _Parser(prog="kvrelay ffn MODEL --")  # type: ignore[no-untyped-call]
    parsed = AsyncEngineArgs.add_cli_args(parser).parse_args(list(arguments))
    check_load_format(parsed.load_format)
    # The sizes describe the pool. This process is one rank of it, and talks to no other.
    alone = {f"{kind}_parallel_size": 1 for kind in ("data", "tensor", "pipeline")}
    vars(parsed).update(alone, model=name, enforce_eager=True, enable_expert_parallel=False)
    try:
        return cast(VllmConfig, AsyncEngineArgs.from_cli_args(parsed).create_engine_config())
    except (OSError, ValueError) as error:
        raise SetupError(f"vLLM cannot configure {name}: {error}") from error


def _start_runtime(config: VllmConfig, device: torch.device) -> None:
    """Set up what vLLM's own worker does before it builds a model."""
    config.kernel_config.ir_op_priority.set_default()
    ir.set_default_torch_wrap(config.compilation_config.ir_enable_torch_wrap)
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        init_distributed_environment(1, 0, f"file://{folder}/ranks", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
    if not current_platform.is_cpu():
        init_workspace_manager(device)
    RoutedExperts.register_oot(ShardExperts, name=RoutedExperts.__name__)


def _sliced(moe: FusedMoEConfig, shard: ExpertShard) -> FusedMoEConfig:
    """The config that makes vLLM load the shard's slice, as a tensor-parallel rank would."""
    if shard.slices == 1:
        return moe
    if moe.has_bias:
        raise SetupError("experts with biases cannot be sliced: use --pipeline-parallel-size")
    if moe.intermediate_size % shard.slices:
        raise SetupError(
            f"--tensor-parallel-size {shard.slices} does not divide the experts' "
            f"intermediate size, {moe.intermediate_size}"
        )
    parallel = dataclasses.replace(
        moe.moe_parallel_config, tp_size=shard.slices, tp_rank=shard.slice
    )
    return dataclasses.replace(
        moe, moe_parallel_config=parallel, intermediate_size_per_partition_unpadded=None
    )


def _check_servable(layer: ShardExperts) -> None:
    method = layer.quant_method
    if method.is_monolithic:
        raise SetupError(
            f"the kernel that {type(method).__name__} chose does its own routing: "
            "choose another with --moe-backend"
        )


def _shape(layer: ShardExperts) -> LayerShape:
    moe = layer.moe_config
    return LayerShape(
        hidden_size=moe.hidden_dim_unpadded or moe.hidden_dim,
        top_k=moe.experts_per_token,
        experts=moe.num_local_experts,
        dtype=moe.in_dtype,
    )
