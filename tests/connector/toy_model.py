"""A model that stores a tag of each token's whole prefix where its keys and values would go.

Before it computes a token it checks all that this token would read, so any missing or stale byte
shows. It works on any cache that vLLM can plan, through that cache's own strides.
"""

import itertools
import zlib
from typing import NamedTuple

import numpy as np
import torch

from kvrelay.v1 import types_pb2 as types

COMPRESSED_TOKENS = 4
"""A ring buffer holds the tokens since the last multiple of this."""


class Scheduled(NamedTuple):
    """One request's part of a step."""

    tags: np.ndarray
    tables: tuple
    start: int
    end: int
    prompt_tokens: int
    retained: int
    """How many tokens of a window are kept, and not attended to."""
    replay_start: int
    """A window that is computed again after a cache hit reaches no further back than this."""


def tags_of(tokens):
    chained = itertools.accumulate(tokens, lambda tag, token: (tag * 31 + token + 1) % 0x7FFFFFFF)
    return np.fromiter(chained, np.int32)


class Layer:
    def __init__(self, name, group, shape, tensor, blocks, *, lookahead=0, rank=0, interleave=1):
        """A draft's layer has a `lookahead`: its KV for a token depends on that many more."""
        self.name, self.group, self.shape = name, group, shape
        self._cache = tensor.view(torch.int32).numpy()
        self._split, self._lookahead = len(tensor) // blocks, lookahead
        self._rank, self._interleave = rank % shape.context_ranks, interleave

    def compute(self, request, checkpoint=None):
        """Some recurrent kernels save a `checkpoint` mid-step: after so many tokens, to a block."""
        tags = request.tags[self._lookahead :] ^ (zlib.crc32(self.name.encode()) >> 1)
        table, start, end = np.array(request.tables[self.group]), request.start, request.end
        if self.shape.recurrent:
            self._recur(table, tags, start, end)
            if checkpoint:
                self._cache[checkpoint[1]] = tags[start + checkpoint[0] - 1]
            return
        blocks, rows, seen = self._places(table, self._first_seen(request), start)
        assert (blocks >= self._split).all(), "a token would attend to the null block"
        assert (self._cache[blocks, :, rows] == tags[seen, None, None]).all(), f"wrong {self.name}"
        blocks, rows, new = self._places(table, start, end)
        backed = blocks >= self._split  # A draft's window has blocks only near a step's end.
        self._cache[blocks[backed], :, rows[backed]] = tags[new[backed], None, None]

    def _recur(self, table, tags, start, end):
        cache, size = self._cache, self.shape.block_size
        assert not start or (cache[table[(start - 1) // size]] == tags[start - 1]).all(), (
            f"wrong state in {self.name}"
        )
        cache[table[(end - 1) // size]] = tags[end - 1]

    def _first_seen(self, request):
        shape, start = self.shape, request.start
        match shape.retention:
            case types.RETENTION_STATE:
                return start - start % COMPRESSED_TOKENS
            case types.RETENTION_CHUNK:
                return start - start % shape.window
            case types.RETENTION_WINDOW if "draft" in self.name:
                # As with DFlash, it attends only once the target has computed the whole prompt.
                is_last = request.end >= request.prompt_tokens
                return max(0, request.end - shape.window + 1) if is_last else start
            case types.RETENTION_WINDOW:
                first = start - (shape.window - request.retained) + 1
                return max(first, 0 if shape.cacheable else request.replay_start)
        return 0

    def _places(self, table, start, end):
        """The kernel blocks and the rows that this rank has for these tokens, and for each row the
        last token that goes into it. A compressed row is there once all of its tokens are."""
        rows, ranks, run = self._cache.shape[2], self.shape.context_ranks, self._interleave
        per_block = rows * self._split
        ratio = self.shape.block_size // ranks // per_block
        tokens = np.arange(start, end)
        tokens = tokens[((tokens + 1) % ratio == 0) & (tokens // run % ranks == self._rank)]
        entry, row = np.divmod((tokens // (run * ranks) * run + tokens % run) // ratio, per_block)
        blocks = table[entry * (not self.shape.is_state)] * self._split + row // rows
        return blocks, row % rows, tokens
