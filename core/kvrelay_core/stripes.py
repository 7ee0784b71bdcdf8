"""Where a prompt is cut into stripes. The planner and every engine must cut at the same places.

The planner fixes the number of stripes from an estimate of the prompt's length. So stripes are
counted back from the end, and the first takes up both the estimate's error and any cached prefix.
It is the one stripe that may take several steps, since its engine waits for no other.
"""

from typing import Annotated, Self

import msgspec

from kvrelay.v1 import types_pb2 as pb


class Stripe(msgspec.Struct, frozen=True):
    """`kvrelay.v1.Stripe`, which explains each field."""

    index: Annotated[int, msgspec.Meta(ge=0)]
    count: Annotated[int, msgspec.Meta(ge=2)]
    tokens: int

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1

    def span(self, prompt_tokens: int, block_size: int) -> range:
        """Its positions in a prompt of this length, or none if there is not a block for each."""
        blocks = -(-prompt_tokens // block_size)
        width = min(self.tokens // block_size, (blocks - 1) // (self.count - 1))
        if width < 1:
            return range(0)
        end = blocks - (self.count - 1 - self.index) * width
        start = end - width if self.index else 0
        return range(start * block_size, min(end * block_size, prompt_tokens))

    def to_proto(self) -> pb.Stripe:
        return pb.Stripe(index=self.index, count=self.count, tokens=self.tokens)

    @classmethod
    def from_proto(cls, stripe: pb.Stripe) -> Self | None:
        return cls(stripe.index, stripe.count, stripe.tokens) if stripe.count else None
