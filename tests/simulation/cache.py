"""A toy engine's block pool and prefix cache, and the keys by which the cluster knows them."""

from collections import Counter
from dataclasses import dataclass

from kvrelay.v1.cluster_pb2 import Prefix
from kvrelay_connector.state.cached_keys import CachedKeys
from kvrelay_connector.state.prompt import Prompt
from tests.simulation.loop import require

BLOCK, FAMILIES, PIECES = 4, 6, 6
KEYS = range(FAMILIES * PIECES)


def blocks_for(tokens):
    return -(-tokens // BLOCK)


@dataclass(frozen=True)
class Text:
    """A prompt. Those of one family begin alike, as the turns of one conversation do."""

    family: object
    tokens: int
    keyed: int = 0
    """How many of its blocks the gateway has a key for. The index knows nothing of the rest."""

    @property
    def prompt(self):
        return Prompt(self.tokens, f"{self.family} {self.tokens}".encode())

    @property
    def keys(self):
        return [self.family * PIECES + n for n in range(min(self.keyed, self.tokens // BLOCK))]

    def prefix(self, estimate):
        ends = [estimate((piece + 1) * BLOCK) for piece in range(len(self.keys))]
        return Prefix(keys=self.keys, end_tokens=ends)

    def content(self, index):
        """What vLLM would hash for the block at `index`."""
        return self.family, min((index + 1) * BLOCK, self.tokens)


class Pool:
    """As in vLLM, a block that nobody holds stays cached until it is taken, the oldest first."""

    def __init__(self, size):
        self.references = Counter()
        self.idle = dict.fromkeys(range(size))
        self._blocks, self._contents = {}, {}
        self.cached_keys = CachedKeys(self._blocks.get)

    def find(self, text, most):
        """The blocks that cache the start of `text`, up to `most` tokens."""
        found = []
        while len(found) < most // BLOCK:
            if (block := self._blocks.get(text.content(len(found)))) is None:
                break
            found.append(block)
        return found

    def enter(self, text, blocks, tokens):
        keys = text.keys
        for index, block in enumerate(blocks[: tokens // BLOCK]):
            if (content := text.content(index)) not in self._blocks:
                self._blocks[content], self._contents[block] = block, content
            if index < len(keys):
                self.cached_keys.hold(keys[index], content)

    def reset(self):
        """vLLM's `reset_prefix_cache`, which calls no hook, and works only on an idle pool."""
        if not self.references.total():
            self._blocks.clear()
            self._contents.clear()

    def take(self, count):
        taken = list(self.idle)[:count]
        for block in taken:
            del self.idle[block]
            self._blocks.pop(self._contents.pop(block, None), None)
        self.references.update(taken)
        self.cached_keys.review(taken)
        return taken

    def pin(self, block_ids):
        for block in block_ids:
            held = self.references[block] or block in self._contents
            require(held, "2: pinned a block that was neither held nor cached")
            self.idle.pop(block, None)
        self.references.update(block_ids)

    def unpin(self, block_ids):
        for block in block_ids:
            self.references[block] -= 1
            require(self.references[block] >= 0, "2: freed a block twice")
            if not self.references[block]:
                self.idle[block] = None

    def free(self):
        return len(self.idle)
