"""A model of the time to first token: a prompt is computed layer by layer, and one link carries it.

`first_token` checks it against real engines, and `projection` applies it to machines we lack.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Prefill:
    """One prompt on an idle pair of engines."""

    tokens: int
    layers: int
    token_bytes: int
    block: int
    chunk: int
    """Tokens in a step: a multiple of `block`."""
    prefill_ms: float
    """Plain vLLM's time to first token."""
    last_token_ms: float
    """The decode engine's step on the last token."""

    def pulled_afterwards(self, bits_per_second):
        return self.prefill_ms + self._wire_ms(self.tokens, bits_per_second) + self.last_token_ms

    def pulled_by_layer(self, bits_per_second):
        computed = arrived = 0
        for start in range(0, self.tokens, self.chunk):
            tokens = min(self.chunk, self.tokens - start)
            for _ in range(self.layers):
                computed += self.prefill_ms * tokens / self.tokens / self.layers
                sending = self._wire_ms(tokens, bits_per_second) / self.layers
                arrived = max(arrived, computed) + sending
        return arrived + self.last_token_ms

    def _wire_ms(self, tokens, bits_per_second):
        whole_blocks = -(-tokens // self.block) * self.block
        return wire_ms(whole_blocks * self.token_bytes, bits_per_second)


def wire_ms(size, bits_per_second):
    return 8000 * size / bits_per_second
