"""The expert layer of an attention engine. vLLM routes, and this sends the rest to the pool."""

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
from kvrelay_experts.attention.pool import Pool
from kvrelay_experts.layers import META, PooledExperts
from kvrelay_experts.wire import Batch


class RemoteExperts(PooledExperts):
    quant_method: FusedMoEMethodBase

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(META, *args, **kwargs)
        # Whatever padding a kernel wants is the worker's affair.
        self.moe_config.hidden_dim = self.moe_config.hidden_dim_unpadded

    def use(self, pool: Pool, config: ExpertsConfig) -> None:
        """Once the model's loader is done with the parameters, drop them for the pool."""
        for name, weight in list(self.named_parameters(recurse=False)):
            if weight.is_meta:
                delattr(self, name)
        del self.quant_method
        self.quant_method = RemoteMethod(self.moe_config, pool, config)


class RemoteMethod(FusedMoEMethodBase):  # type: ignore[misc]
    supports_internal_mk = True
    """Data-parallel ranks need not gather each other's tokens."""
    mk_can_overlap_shared_experts = True
    """The shared experts are left to `apply`, which runs them while its calls are in flight."""

    def __init__(self, moe: FusedMoEConfig, pool: Pool, config: ExpertsConfig) -> None:
        super().__init__(moe)
        self._pool = pool
        self._config = config
        # Tensor-parallel ranks have the same rows, and vLLM sums what they return. So each
        # sends its share of the rows and returns zeros for the rest, and the sum is exact.
        group = get_tp_group()
        self._rank = (group.rank_in_group, group.world_size) if moe.tp_size > 1 else (0, 1)

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        """There are none."""

    def get_fused_moe_quant_config(self, layer: RemoteExperts) -> None:
        """Hidden states travel as they are."""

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
        runs = split.shares(self._micro_batches(len(batch)), *self._rank)
        return self._pool.exchange(layer.layer_name, batch, runs, run_shared_experts).to(x.device)

    def _micro_batches(self, tokens: int) -> list[range]:
        count = self._config.micro_batches
        by_request = count > 1 and self._config.split_by is Split.REQUEST
        return split.micro_batches(tokens, count, _request_starts() if by_request else None)


def _request_starts() -> list[int]:
    """The row at which each of the step's requests begins. A warm-up has none."""
    context = get_forward_context()
    if "kvrelay_request_starts" not in context.additional_kwargs:
        layers = context.attn_metadata.values() if isinstance(context.attn_metadata, dict) else ()
        found = (getattr(metadata, "query_start_loc", None) for metadata in layers)
        starts: list[int] = next((rows.tolist() for rows in found if rows is not None), [])
        context.additional_kwargs["kvrelay_request_starts"] = starts
    return list(context.additional_kwargs["kvrelay_request_starts"])
