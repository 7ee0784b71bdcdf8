"""Which of a request's blocks a sink needs, for each kind of KV cache group.

vLLM gives a request one block table per group of layers. With a prompt of eight blocks:

    full attention    # # # # # # # #     every block
    sliding window    . . . . . # # #     the blocks that the next token can see
    local chunks      . . . .|. . # #     the same, which is back to the start of its chunk
    recurrent state   . . . . . . + #     one block: the state after the last token
    ring buffer       #                   one block: the tokens that are not yet compressed

The block marked + is the checkpoint, which only a chat's next turn needs: see
`adapter/checkpoints.py`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.types_pb2 import BlockRun

Tables = Sequence[Sequence[int]]
"""A request's block ids, by group and then by position."""

_FEW_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Group:
    """What one of vLLM's KV cache groups keeps of a prompt."""

    block_size: int
    """The tokens of a prompt that one entry of the block table covers."""
    retention: types.Retention.ValueType = types.RETENTION_FULL
    window: int = 0
    """The tokens in a window, the attending one included, or in a local chunk. Otherwise 0."""
    cacheable: bool = True
    """Whether the prefix cache keeps its blocks. If not, vLLM does without them after a hit: a ring
    buffer holds nothing at a block boundary, and a window is computed again."""
    extra_states: int = 0
    """A recurrent group's blocks for speculated tokens, and for a checkpoint saved mid-step."""
    context_ranks: int = 1
    """With context parallelism, how many ranks share out the tokens of each block."""

    @property
    def keeps_all(self) -> bool:
        return self.retention == types.RETENTION_FULL

    @property
    def is_state(self) -> bool:
        """Whether it is one block that each step overwrites: a recurrent state or a ring buffer."""
        return self.retention == types.RETENTION_STATE

    @property
    def recurrent(self) -> bool:
        return self.is_state and self.cacheable

    def needed(self, start: int, stop: int, end_token: int) -> range:
        """The block table positions, for the tokens from `start` to `stop`, that a sink needs in
        order to go on computing from `end_token`."""
        match self.retention:
            case types.RETENTION_STATE:
                last = (end_token - 1) // self.block_size if self.recurrent else 0
                return range(last, last + (stop == end_token))
            case types.RETENTION_WINDOW:
                start = max(start, end_token - self.window + 1)
            case types.RETENTION_CHUNK:
                start = max(start, end_token - end_token % self.window)
        return range(start // self.block_size, -(-stop // self.block_size))

    def max_blocks(self, tokens_in_flight: int) -> int:
        """The most blocks that one request holds, however long it is, or 0 if there is no limit."""
        if self.is_state:
            # A recurrent state also needs the one that it is computed from.
            return 1 + self.recurrent + self.extra_states
        return self.window and -(-(self.window - 1 + tokens_in_flight) // self.block_size) + 1


class Groups(tuple[Group, ...]):
    """An engine's KV cache groups, in vLLM's order."""

    @property
    def block_size(self) -> int:
        """The smallest number of tokens that fills whole blocks in every attention group."""
        return math.lcm(*(group.block_size for group in self if not group.is_state))

    @property
    def cache_granularity(self) -> int:
        """vLLM finds cached prefixes in multiples of this, which fills blocks in every group."""
        return math.lcm(*(group.block_size for group in self))

    @property
    def recurrent(self) -> list[int]:
        """The indices of the groups with recurrent states."""
        return [index for index, group in enumerate(self) if group.recurrent]

    @property
    def cacheable(self) -> list[int]:
        """The indices of the groups that the prefix cache keeps, which are all that a loan has."""
        return [index for index, group in enumerate(self) if group.cacheable]

    @property
    def not_worth_pulling(self) -> int:
        """A sink computes up to this many missing tokens, and does not wait for a pull.

        That is one block with full attention. With windows or recurrent layers it is only a few
        tokens: the sink can then resume only at the end of an earlier prompt, up to a block before
        the source does, and vLLM enlarges a recurrent model's blocks to hundreds of tokens.
        A pull must cover any window of which the sink's prefix cache supplies no part.
        """
        uncached_windows = [group.window for group in self if not group.cacheable]
        return self.block_size if self.can_rewind else max([_FEW_TOKENS, *uncached_windows])

    @property
    def can_rewind(self) -> bool:
        """Whether a loaded prompt can give up its last token, to compute it again and sample.

        A state cannot forget a token, and a window has dropped a token that it would need again.
        """
        return all(group.keeps_all for group in self)

    @property
    def has_fine_windows(self) -> bool:
        """Whether some window, and its blocks, are shorter than the others' blocks. Unless a prompt
        ends with one of those, that window has moved on from where the prefix cache needs it."""
        windows = (group for group in self if group.window and group.cacheable)
        return any(max(group.window, group.block_size) < self.block_size for group in windows)

    @property
    def keeps_prefix(self) -> bool:
        """Whether the start of a failed load can be used without the rest. vLLM allows that only
        for a cache with a single group."""
        return self.can_rewind and len(self) == 1

    def checkpoint(self, tokens: int) -> int:
        """The last token position within `tokens` at which vLLM can cache the recurrent states, or
        0 if there is none."""
        return tokens - tokens % self.cache_granularity if self.recurrent else 0

    def runs(self, tables: Tables, start: int, stop: int, end_token: int) -> list[BlockRun]:
        """The blocks that carry the tokens from `start` to `stop` of a transfer, group by group.

        A table can go on past the transfer's `end_token`, with blocks for speculated tokens.
        """
        return [
            BlockRun(group=index, first_index=needed.start, block_ids=[table[i] for i in needed])
            for index, (group, table) in enumerate(zip(self, tables, strict=True))
            if (needed := group.needed(start, stop, end_token))
        ]
