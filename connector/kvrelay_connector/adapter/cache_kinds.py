"""The kinds of KV cache that can be transferred. To add one, add its row here.

`layout/groups.py` says which blocks each retention moves. How a page is filled needs no row: the
cache of a sparse attention's indexer, for one, is full attention in a format of its own.
"""

from typing import Any, NamedTuple

from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.layout.groups import Group


class Kind(NamedTuple):
    retention: types.Retention.ValueType
    window: tuple[str, ...] = ()
    """The names of vLLM's parameters whose sum is `Group.window`."""
    extra_states: tuple[str, ...] = ()
    """The same for `Group.extra_states`."""

    def group(self, block_size: int, parameters: Any, cacheable: bool, ranks: int) -> Group:
        """`block_size` is what each of the `ranks` that share out the context holds of a block."""
        window, extra_states = (
            sum(getattr(parameters, name) for name in names)
            for names in (self.window, self.extra_states)
        )
        return Group(block_size * ranks, self.retention, window, cacheable, extra_states, ranks)


_FULL = Kind(types.RETENTION_FULL)
# Multi-module MTP writes its last tokens again, and so keeps a few more before the window.
_WINDOW = Kind(types.RETENTION_WINDOW, window=("sliding_window", "extra_retained_tokens"))

KINDS = {
    "FullAttention": _FULL,
    "MLAAttention": _FULL,
    "SlidingWindow": _WINDOW,
    "SlidingWindowMLA": _WINDOW,
    "DFlashSlidingWindow": _WINDOW,
    "ChunkedLocalAttention": Kind(types.RETENTION_CHUNK, window=("attention_chunk_size",)),
    "Mamba": Kind(
        types.RETENTION_STATE,
        extra_states=("num_speculative_blocks", "num_prefill_checkpoint_blocks"),
    ),
    "CircularBuffer": Kind(types.RETENTION_STATE),
}
"""By the name of vLLM's class for it, without "Manager" or, in older releases, "Spec". A subclass
needs a row of its own, since it keeps something that its parent does not."""

PAGES = {"AttentionSpec", "MLAAttentionSpec", "NVFP4AttentionSpec", "MambaSpec"}
"""In releases that have managers, the specs whose blocks are addressed through the block table."""
