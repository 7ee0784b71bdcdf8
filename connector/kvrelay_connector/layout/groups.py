"""Which of a request's blocks a sink needs, for each kind of KV cache group.

vLLM gives a request one block table per group of layers. With a prompt of eight blocks:

    full attention   # # # # # # # #     every block
    sliding window   . . . . . # # #     the blocks that the next token can see
    recurrent        . . . . . . + #     one block: the state after the last token

The block marked + is the checkpoint, which only a chat's next turn needs: see
`adapter/checkpoints.py`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.v1.types_pb2 import BlockRun

Tables = Sequence[Sequence[int]]
"""A request's block ids, by group and then by position."""

_FEW_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Group:
    """What one of vLLM's KV cache groups keeps of a prompt: all of it, a window or a state."""

    block_size: int
    window: int = 0
    """How many tokens one token attends to, itself included, or 0 for all."""
    recurrent: bool = False
    extra_states: int = 0
    """A recurrent group's blocks for speculated tokens, and for a checkpoint saved mid-step."""

    @property
    def keeps_all(self) -> bool:
        return not (self.window or self.recurrent)

    def needed(self, start: int, stop: int, end_token: int) -> range:
        """The block table positions, for the tokens from `start` to `stop`, that a sink needs in
        order to go on computing from `end_token`."""
        if self.recurrent:
            last = (end_token - 1) // self.block_size
            return range(last, last + (stop == end_token))
        if self.window:
            start = max(start, end_token - self.window + 1)
        return range(start // self.block_size, -(-stop // self.block_size))

    def max_blocks(self, tokens_in_flight: int) -> int:
        """The most blocks that one request holds, however long it is, or 0 if there is no limit."""
        if self.recurrent:
            return 2 + self.extra_states  # The two are a state and the one it is computed from.
        return self.window and -(-(self.window - 1 + tokens_in_flight) // self.block_size) + 1


class Groups(tuple[Group, ...]):
    """An engine's KV cache groups, in vLLM's order."""

    @property
    def block_size(self) -> int:
        """The smallest number of tokens that fills whole blocks in every attention group."""
        return math.lcm(*(group.block_size for group in self if not group.recurrent))

    @property
    def cache_granularity(self) -> int:
        """vLLM finds cached prefixes in multiples of this, which fills blocks in every group."""
        return math.lcm(*(group.block_size for group in self))

    @property
    def states(self) -> list[int]:
        """The indices of the recurrent groups."""
        return [index for index, group in enumerate(self) if group.recurrent]

    @property
    def not_worth_pulling(self) -> int:
        """A sink computes up to this many missing tokens, and does not wait for a pull.

        That is one block with full attention. With windows or recurrent layers it is only a few
        tokens: the sink can then resume only at the end of an earlier prompt, up to a block before
        the source does, and vLLM enlarges a recurrent model's blocks to hundreds of tokens.
        """
        return self.block_size if self.can_rewind else _FEW_TOKENS

    @property
    def can_rewind(self) -> bool:
        """Whether a loaded prompt can give up its last token, to compute it again and sample.

        A state cannot forget a token, and a window has dropped a token that it would need again.
        """
        return all(group.keeps_all for group in self)

    @property
    def keeps_prefix(self) -> bool:
        """Whether the start of a failed load can be used without the rest. vLLM allows that only
        for a cache with a single group."""
        return self.can_rewind and len(self) == 1

    def checkpoint(self, tokens: int) -> int:
        """The last token position within `tokens` at which vLLM can cache the recurrent states, or
        0 if there is none."""
        return tokens - tokens % self.cache_granularity if self.states else 0

    def runs(self, tables: Tables, start: int, stop: int, end_token: int) -> list[BlockRun]:
        """The blocks that carry the tokens from `start` to `stop` of a transfer, group by group.

        A table can go on past the transfer's `end_token`, with blocks for speculated tokens.
        """
        return [
            BlockRun(group=index, first_index=needed.start, block_ids=[table[i] for i in needed])
            for index, (group, table) in enumerate(zip(self, tables, strict=True))
            if (needed := group.needed(start, stop, end_token))
        ]
