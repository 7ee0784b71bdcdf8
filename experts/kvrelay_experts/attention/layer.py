"""An attention engine's expert layer. vLLM still routes, and FFN workers run the experts."""

from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.runner.shared_experts import (
    SharedExperts,
    SharedExpertsOrder,
)

from kvrelay_core.experts_config import ExpertsConfig, Split
from kvrelay_experts.attention import split
from kvrelay_experts.attention.ffn_client import FfnClient
from kvrelay_experts.layers import META, PooledExperts
from kvrelay_experts.wire import Batch


class RemoteExperts(PooledExperts):
    """Replaces vLLM's expert layer with one whose weights are never loaded."""

    quant_method: FusedMoEMethodBase

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(META, *args, **kwargs)
        # If a kernel needs a padded hidden size, the worker pads it.
        self.moe_config.hidden_dim = self.moe_config.hidden_dim_unpadded

    def use(self, client: FfnClient, config: ExpertsConfig) -> None:
        """Drop the placeholder parameters, and send this layer's work to `client`.

        Call this only after the model's loader, which looks the parameters up, has finished.
        """
        for name, weight in list(self.named_parameters(recurse=False)):
            if weight.is_meta:
                delattr(self, name)
        del self.quant_method
        self.quant_method = RemoteMethod(self.moe_config, client, config)


class RemoteMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """Replaces the layer's quantization method, whose `apply` vLLM calls to run the experts."""

    supports_internal_mk = True
    """Tells vLLM that data-parallel ranks need not gather each other's tokens."""
    mk_can_overlap_shared_experts = True
    """Tells vLLM to leave the shared experts to `apply`, which overlaps them with its calls."""

    def __init__(self, moe: FusedMoEConfig, client: FfnClient, config: ExpertsConfig) -> None:
        super().__init__(moe)
        self._client = client
        self._config = config
        # Tensor-parallel ranks have the same rows, and vLLM sums what they return. So each
        # sends its share of the rows and returns zeros for the rest, and the sum is exact.
        group = get_tp_group()
        self._rank = (group.rank_in_group, group.world_size) if moe.tp_size > 1 else (0, 1)

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        """The weights are on the FFN workers, so there are none to create."""

    def get_fused_moe_quant_config(self, layer: RemoteExperts) -> None:
        """Hidden states are sent unquantized."""

    def apply(
        self,
        layer: RemoteExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: SharedExperts | None,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        def run_shared_experts() -> None:
            if shared_experts is not None:
                shared_experts(shared_experts_input, SharedExpertsOrder.MK_INTERNAL_OVERLAPPED)

        batch = Batch.in_host_memory(x, topk_weights, topk_ids)
        ranges = split.rank_shares(self._micro_batches(len(batch)), *self._rank)
        output = self._client.exchange(layer.layer_name, batch, ranges, run_shared_experts)
        return output.to(x.device)

    def _micro_batches(self, tokens: int) -> list[range]:
        count = self._config.micro_batches
        by_request = count > 1 and self._config.split_by is Split.REQUEST
        return split.micro_batches(tokens, count, _request_starts() if by_request else None)


def _request_starts() -> list[int]:
    """The row at which each of the step's requests begins. It is empty in a warm-up run."""
    context = get_forward_context()
    if "kvrelay_request_starts" not in context.additional_kwargs:
        layers = context.attn_metadata.values() if isinstance(context.attn_metadata, dict) else ()
        found = (getattr(metadata, "query_start_loc", None) for metadata in layers)
        starts: list[int] = next((rows.tolist() for rows in found if rows is not None), [])
        context.additional_kwargs["kvrelay_request_starts"] = starts
    return list(context.additional_kwargs["kvrelay_request_starts"])
