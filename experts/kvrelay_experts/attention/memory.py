"""Frees the spare copies of weights that loading a model on a CPU leaves behind.

They are negligible in an engine that holds its experts. In an engine whose experts are remote, they
would be a quarter of its memory.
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
    """Drop the packed copy of each input embedding.

    vLLM packs every embedding for matrix products, though only the LM head computes any. The others
    are given vLLM's own fallback, which needs no copy and is still correct if called.
    """
    tables = [module for module in model.modules() if isinstance(module, VocabParallelEmbedding)]
    inputs = [table for table in tables if not isinstance(table, ParallelLMHead)]
    if len(inputs) == len(tables):
        return  # With no head of its own, the model multiplies by its embedding.
    for table in inputs:
        if hasattr(table, "cpu_linear"):
            table.cpu_linear = nn.functional.linear


def _release_free_memory() -> None:
    """Make the allocator return to the system what repacking the weights has freed.

    The allocator is tcmalloc where vLLM has preloaded it, and otherwise glibc's.
    """
    process = ctypes.CDLL(None)
    if hasattr(process, "MallocExtension_ReleaseFreeMemory"):
        process.MallocExtension_ReleaseFreeMemory()
    elif hasattr(process, "malloc_trim"):
        process.malloc_trim(0)
