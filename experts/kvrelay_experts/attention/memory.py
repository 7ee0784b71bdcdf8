"""Copies of weights that loading leaves behind on a CPU.

Beside the experts they are a rounding error. Without those, they are a quarter of the engine.
"""

import ctypes

from torch import nn
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)


def drop_spare_copies(model: nn.Module) -> None:
    _unpack_input_embeddings(model)
    _release_free_memory()


def _unpack_input_embeddings(model: nn.Module) -> None:
    """vLLM packs a copy of every embedding for matrix products, though only the head does any.

    The others get vLLM's own fallback, which needs no copy and would still be right.
    """
    tables = [module for module in model.modules() if isinstance(module, VocabParallelEmbedding)]
    inputs = [table for table in tables if not isinstance(table, ParallelLMHead)]
    if len(inputs) == len(tables):
        return  # With no head of its own, the model multiplies by its embedding.
    for table in inputs:
        if hasattr(table, "cpu_linear"):
            table.cpu_linear = nn.functional.linear


def _release_free_memory() -> None:
    """The allocator keeps what repacking has freed. vLLM preloads tcmalloc where it has it."""
    process = ctypes.CDLL(None)
    if hasattr(process, "MallocExtension_ReleaseFreeMemory"):
        process.MallocExtension_ReleaseFreeMemory()
    elif hasattr(process, "malloc_trim"):
        process.malloc_trim(0)
