"""Lets the peer's NIXL thread sleep until it has work, as kvrelay's own does.

NIXL's Python wrapper fixes its progress thread's delay at 0, so that the thread spins. A GPU host
has a core to spare for that. Here it would halve the engine's speed, and still slow it at the
lowest priority. The peer's workers import this module through `--worker-extension-cls`.
"""

from nixl import _bindings

_DELAY_MICROSECONDS = 100_000
_make_agent = _bindings.nixlAgent


def _make_quiet_agent(name, config):
    config.pthrDelay = _DELAY_MICROSECONDS
    return _make_agent(name, config)


_bindings.nixlAgent = _make_quiet_agent


class Extension:
    """It adds nothing to the worker: being imported is its job."""
