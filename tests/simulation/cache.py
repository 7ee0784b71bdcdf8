"""A small prefix cache behind the connector's real bookkeeping. It steers requests, and no more."""

from collections import OrderedDict

from kvrelay.v1.cluster_pb2 import Prefix
from kvrelay.v1.connector_pb2 import Report
from kvrelay_connector.state.cached_keys import CachedKeys
from tests.simulation.engine import BLOCK

FAMILIES, PIECES, CAPACITY = 4, 6, 7
KEYS = range(FAMILIES * PIECES)


def prefix_of(family, tokens):
    pieces = range(min(tokens // BLOCK, PIECES))
    keys = [family * PIECES + piece for piece in pieces]
    return Prefix(keys=keys, end_tokens=[(piece + 1) * BLOCK * 3 // 4 for piece in pieces])


class Cache:
    """Each key has a block of its own, with the same number."""

    def __init__(self, send):
        self.held = OrderedDict()
        self.cached_keys = CachedKeys(
            lambda content: content[0] if content[0] in self.held else None
        )
        self._send = send

    def use(self, prefix):
        for key in reversed(prefix.keys):
            self.held[key] = self.held.pop(key, None)
            self.cached_keys.hold(key, bytes([key]))
        while len(self.held) > CAPACITY:
            self.cached_keys.review([self.held.popitem(last=False)[0]])
        if self.cached_keys.has_news:
            self.report()

    def report(self, complete=False):
        self._send(Report(cache=self.cached_keys.take_update(complete=complete)))
