"""Tensors on a connection. `experts.proto` describes the conversation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

MAX_CALL_TOKENS = 32_768
MAX_FRAME_BYTES = 64 << 10


@dataclass(frozen=True, slots=True)
class LayerShape:
    hidden_size: int
    top_k: int
    experts: int
    dtype: torch.dtype


@dataclass(frozen=True, slots=True)
class Batch:
    """Routed tokens, in host memory: a row of each tensor per token."""

    hidden: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor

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
        if ids.numpy().min(initial=0) < 0:  # How GPU routers mark the rows that only pad a batch.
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

    def __getitem__(self, run: range) -> Self:
        if len(run) == len(self):
            return self
        rows = slice(run.start, run.stop)
        return type(self)(self.hidden[rows], self.weights[rows], self.ids[rows])

    def segments(self) -> list[memoryview]:
        return [memory(self.hidden), memory(self.weights), memory(self.ids)]


def memory(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous tensor, not a copy. NumPy has no bfloat16, hence the view."""
    return tensor.view(torch.uint8).numpy().data.cast("B")
