"""An HTTP call to an engine and its answer, whether the engine is this sidecar's or a peer's."""

from collections.abc import Mapping
from typing import Literal

import msgspec
from multidict import CIMultiDict

Leg = Literal["prefill", "decode"]

DP_RANK = "x-data-parallel-rank"

# The route and the headers that sidecars use among themselves.
STATUS_PATH = "/kvrelay/status"
LEG = "x-kvrelay-leg"
TRANSFER_ID = "x-kvrelay-transfer-id"
PARSES_REASONING = "x-kvrelay-parses-reasoning"
FAILURE = "x-kvrelay-failure"
"""Marks a response as written by a sidecar, so that it is never mistaken for its engine's."""
UNDELIVERED = "x-kvrelay-undelivered"
"""Goes with FAILURE if the call never reached the engine."""

_NOT_FORWARDED = frozenset(
    {
        *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"),
        *("accept-encoding", "content-encoding", "content-length", "date", "expect", "host"),
        *("authorization", "proxy-authorization", "server", "x-api-key", DP_RANK),
    }
)


class InstanceLost(Exception):
    """An instance cannot answer. The request may be the cause, so it counts as a lost engine.

    The message must never quote the prompt.
    """


class Unavailable(InstanceLost):
    """The request cannot be the cause: it never reached the engine, or an operator evicted that."""


class Unreachable(Unavailable):
    """The instance's host does not acknowledge our packets, though other hosts may reach it."""


def end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    """The headers to forward: all but hop-by-hop ones, credentials and kvrelay's own."""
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
    """An HTTP request for an engine."""

    method: str
    target: str
    """The path and the query, already percent-encoded."""
    headers: CIMultiDict[str] = msgspec.field(default_factory=CIMultiDict)
    body: bytes = b""
    leg: Leg | None = None
    """None for a call that generates nothing."""
    transfer_id: str = ""
    dp_rank: int | None = None
    """The data-parallel rank that must serve the call, or None if the engine has only one."""


class Answer(msgspec.Struct, frozen=True):
    """An HTTP response whose body has been read in full."""

    status: int
    headers: CIMultiDict[str]
    body: bytes
