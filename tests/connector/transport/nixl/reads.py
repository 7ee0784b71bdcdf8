"""A prompt of two chunks, and how to pull it through NIXL."""

import psutil

from tests.connector.workers import chunk, load

REMOTE, LOCAL = [9, 2, 3, 12], [5, 6, 1, 15]
FIRST, SECOND = chunk(0, 8, REMOTE[:2]), chunk(8, 16, REMOTE[2:])


def pull(d, p, *chunks, transfer_id="t", into=LOCAL, **fields):
    order = p.order(*chunks, transport="nixl", transfer_id=transfer_id, **fields)
    d.apply([load(into, transfer_id), order])


def sockets(status):
    return [c for c in psutil.Process().net_connections() if c.status == status]
