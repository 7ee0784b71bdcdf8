"""An HTTP call to an engine and its reply, the same whether the engine is ours or a peer's."""

from collections.abc import Mapping
from typing import Literal

import msgspec
from multidict import CIMultiDict

Leg = Literal["prefill", "decode"]

DP_RANK = "x-data-parallel-rank"

# Between sidecars.
STATUS_PATH = "/kvrelay/status"
LEG = "x-kvrelay-leg"
TRANSFER_ID = "x-kvrelay-transfer-id"
PARSES_REASONING = "x-kvrelay-parses-reasoning"
FAILURE = "x-kvrelay-failure"
"""Marks a response as the sidecar's, so that it is never taken for the engine's."""

_NOT_FORWARDED = frozenset(
    {
        *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"),
        *("accept-encoding", "content-encoding", "content-length", "date", "expect", "host"),
        *("authorization", "proxy-authorization", "server", "x-api-key", DP_RANK),
    }
)


class InstanceLost(Exception):
    """An instance cannot answer, through no fault of the request. Never quotes the prompt."""


class Unreachable(InstanceLost):
    """Its host gives no sign that our packets arrive. Other hosts' may."""


def end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    """The headers that mean something beyond this hop. Credentials and our own do not."""
    return CIMultiDict(
        [
            (name, value)
            for name, value in headers.items()
            if (lower := name.lower()) not in _NOT_FORWARDED
            and not lower.startswith("x-kvrelay-")
            and value.isascii()
        ]
    )


class Call(msgspec.Struct, frozen=True):
    method: str
    target: str
    """The path and the query, already percent-encoded."""
    headers: CIMultiDict[str] = msgspec.field(default_factory=CIMultiDict)
    body: bytes = b""
    leg: Leg | None = None
    """None for a call that generates nothing."""
    transfer_id: str = ""
    dp_rank: int | None = None
    """Which of an engine's data-parallel ranks it is for, if there are several."""


class Answer(msgspec.Struct, frozen=True):
    """A whole response."""

    status: int
    headers: CIMultiDict[str]
    body: bytes
