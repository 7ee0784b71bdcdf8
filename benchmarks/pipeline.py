"""A model of the time to first token: a prompt is computed layer by layer, and one link carries it.

`first_token` checks it against real engines, and `projection` applies it to machines we lack.
"""

from dataclasses import dataclass

# The outputs of a busy decode engine, from the prefill's last layer to the first token, on a link
# that takes no time. tests/newest/test_busy_decode.py holds these numbers to its own count.
OUR_STEPS, PEER_STEPS = 3, 4
# Whatever reaches a busy engine comes in the middle of a step, on average.
_MIDSTEP = 0.5


@dataclass(frozen=True)
class Prefill:
    """One prompt, on a prefill engine that has nothing else to do."""

    tokens: int
    layers: int
    token_bytes: int
    block: int
    chunk: int
    """Tokens in a step: a multiple of `block`."""
    prefill_ms: float
    """Plain vLLM's time to first token."""
    last_token_ms: float
    """The decode engine's step on the last token. A `busy` engine's steps all take as long."""

    def pulled_afterwards(self, bits_per_second, busy=False):
        wire, step = self._wire_ms(self.tokens, bits_per_second), self.last_token_ms
        if not busy:
            return self.prefill_ms + wire + step
        # One of the counted steps waits for the read. A longer read takes that step's place, and
        # is not rounded up to whole steps, which favours the peer.
        return self.prefill_ms + max(wire, step) + (PEER_STEPS - 1 - _MIDSTEP) * step

    def pulled_by_layer(self, bits_per_second, busy=False):
        # A busy engine begins the load with its next step.
        computed, arrived = 0, _MIDSTEP * self.last_token_ms if busy else 0
        for start in range(0, self.tokens, self.chunk):
            tokens = min(self.chunk, self.tokens - start)
            for _ in range(self.layers):
                computed += self.prefill_ms * tokens / self.tokens / self.layers
                sending = self._wire_ms(tokens, bits_per_second) / self.layers
                arrived = max(arrived, computed) + sending
        return arrived + (OUR_STEPS - _MIDSTEP if busy else 1) * self.last_token_ms

    def _wire_ms(self, tokens, bits_per_second):
        whole_blocks = -(-tokens // self.block) * self.block
        return wire_ms(whole_blocks * self.token_bytes, bits_per_second)


def wire_ms(size, bits_per_second):
    return 8000 * size / bits_per_second
