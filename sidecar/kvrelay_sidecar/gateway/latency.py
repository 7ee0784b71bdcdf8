"""Times a stream as its client gets it, for the control plane to judge by the objectives."""

import math
from array import array

from kvrelay.v1.cluster_pb2 import RequestFinished

GAP_RANK = 0.95
"""A stream's token gap is this quantile of the waits between its tokens."""


class Latency:
    """The waits of one stream. Tokens that arrive together count as one."""

    def __init__(self, now: float) -> None:
        self._last = now
        self._waits = array("f")
        """The seconds until the first token, and then between each two."""

    def note_tokens(self, now: float) -> None:
        self._waits.append(now - self._last)
        self._last = now

    def fill(self, finished: RequestFinished) -> None:
        if self._waits:
            finished.first_token, finished.tokens = self._waits[0], len(self._waits)
        if gaps := sorted(self._waits[1:]):
            finished.token_gap = gaps[math.ceil(GAP_RANK * len(gaps)) - 1]
