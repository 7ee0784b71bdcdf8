"""The tensors that ranks and FFN workers exchange. `experts.proto` describes the protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

FFN_PROTOCOL_VERSION = 1
"""The version in an `ExpertHello`, which must be equal at both ends. It is separate from the
control plane's `PROTOCOL_VERSION`, so that raising that one does not split a pool of workers."""
MAX_CALL_TOKENS = 32_768
MAX_FRAME_BYTES = 64 << 10


@dataclass(frozen=True, slots=True)
class LayerShape:
    """What a call to one expert layer must look like."""

    hidden_size: int
    top_k: int
    experts: int
    dtype: torch.dtype


@dataclass(frozen=True, slots=True)
class Batch:
    """Tokens that have been routed to experts, in host memory. Each tensor has a row per token."""

    hidden: torch.Tensor
    weights: torch.Tensor
    """The router's weight for each of the token's `top_k` experts."""
    ids: torch.Tensor
    """The indices of those experts."""

    @classmethod
    def empty(cls, tokens: int, shape: LayerShape) -> Self:
        return cls(
            torch.empty(tokens, shape.hidden_size, dtype=shape.dtype),
            torch.empty(tokens, shape.top_k, dtype=torch.float32),
            torch.empty(tokens, shape.top_k, dtype=torch.int32),
        )

    @classmethod
    def in_host_memory(cls, hidden: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> Self:
        weights, ids = weights.to("cpu", torch.float32), ids.to("cpu", torch.int32)
        if ids.numpy().min(initial=0) < 0:  # GPU routers give padding rows a negative expert id.
            weights, ids = weights.masked_fill(ids < 0, 0), ids.clamp(min=0)
        return cls(hidden.cpu().contiguous(), weights.contiguous(), ids.contiguous())

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        if len(batches) == 1:
            return batches[0]
        return cls(
            torch.cat([batch.hidden for batch in batches]),
            torch.cat([batch.weights for batch in batches]),
            torch.cat([batch.ids for batch in batches]),
        )

    def __len__(self) -> int:
        return self.hidden.shape[0]

    def __getitem__(self, rows: range) -> Self:
        if len(rows) == len(self):
            return self
        part = slice(rows.start, rows.stop)
        return type(self)(self.hidden[part], self.weights[part], self.ids[part])

    def segments(self) -> list[memoryview]:
        return [memory(self.hidden), memory(self.weights), memory(self.ids)]


def memory(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous tensor, without a copy.

    The tensor is viewed as uint8 first, because NumPy has no bfloat16.
    """
    return tensor.view(torch.uint8).numpy().data.cast("B")
