"""The load format of an attention engine: vLLM's default one, with the experts left out."""

import atexit
import dataclasses
import logging
import socket
from contextlib import ExitStack

import kvrelay_experts.vllm_surface  # noqa: F401  Reports what the imports below would miss.

# isort: split
from torch import nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from kvrelay.v1.experts_pb2 import ExpertNeed
from kvrelay_connector.adapter.fingerprint import model_fingerprint
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.errors import SetupError
from kvrelay_core.experts_config import ExpertsConfig
from kvrelay_core.telemetry import tracing
from kvrelay_experts.attention.ffn_client import FfnClient
from kvrelay_experts.attention.layer import RemoteExperts
from kvrelay_experts.attention.link import ExpertMapLink
from kvrelay_experts.attention.memory import drop_spare_copies
from kvrelay_experts.layers import expert_layers
from kvrelay_experts.wire import MAX_CALL_TOKENS

logger = logging.getLogger("vllm.kvrelay")


class AttentionLoader(DefaultModelLoader):  # type: ignore[misc]
    """Loads all but the routed experts, and connects their layers to the FFN workers."""

    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(dataclasses.replace(load_config, load_format="auto"))

    def load_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        check_supported(vllm_config)
        RoutedExperts.register_oot(RemoteExperts, name=RoutedExperts.__name__)
        model: nn.Module = super().load_model(vllm_config, model_config, prefix)
        drop_spare_copies(model)
        return model

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        layers = expert_layers(model, RemoteExperts)
        config = ExpertsConfig.from_env()
        super().load_weights(model, model_config)
        need = ExpertNeed(
            fingerprint=model_fingerprint(get_current_vllm_config()), layers=list(layers)
        )
        client = _connect(config, need)
        for layer in layers.values():
            layer.use(client, config)
        logger.info("The experts of %d layers are left to FFN workers", len(layers))


def check_supported(config: VllmConfig) -> None:
    """Refuse, by name, each vLLM feature that would give wrong results with remote experts."""
    model, parallel = config.model_config, config.parallel_config
    unsupported = {
        # A captured or compiled step would replay without making its calls.
        "compilation or CUDA graphs (pass --enforce-eager)": not model.enforce_eager,
        "--enable-expert-parallel": parallel.enable_expert_parallel,
        "--enable-eplb": parallel.enable_eplb,
        "dual-batch overlap (use --micro-batches)": parallel.use_ubatching,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "LoRA": config.lora_config is not None,
        "speculative decoding": config.speculative_config is not None,
        "sleep mode": model.enable_sleep_mode,
        f"--max-num-batched-tokens above {MAX_CALL_TOKENS}": (
            config.scheduler_config.max_num_batched_tokens > MAX_CALL_TOKENS
        ),
    }
    if found := [feature for feature, present in unsupported.items() if present]:
        raise SetupError(f"remote experts do not support {' or '.join(found)}")


def _connect(config: ExpertsConfig, need: ExpertNeed) -> FfnClient:
    """Start the client and its link to the sidecar.

    vLLM does not tell a loader when the engine stops, so both last until the process exits.
    """
    stack = ExitStack()
    atexit.register(stack.close)
    credentials = ClusterCredentials.from_env()
    tracer = stack.enter_context(tracing("kvrelay-attention", socket.gethostname()))
    client = FfnClient(config, need.fingerprint, credentials, tracer)
    stack.callback(ExpertMapLink(config.sidecar, credentials.token, need, client).close)
    return client
