"""Finds the circular waits that become possible when gateways underestimate their prompts.

Admission rules a circular wait out by claiming room for every leg, but it has only estimates:

1. Two engines each pin blocks for the other, and each must load what the other has pinned.
2. The prompts prove longer than estimated, so on neither engine does the load fit beside the pins.
3. Each engine's pins stay until the other's load has run.

Where instances have one role each, KV flows back only through a loan, between stripes, or in a plan
by objectives. So those are the transfers that are watched.
"""

from collections.abc import Iterable

from kvrelay_controlplane.fleet.ledger import Ledger
from kvrelay_controlplane.fleet.registry import Registry
from kvrelay_controlplane.transfers.transfer import State, Transfer


def may_close_a_circle(
    watched: Transfer, live: Iterable[Transfer], registry: Registry, ledger: Ledger
) -> bool:
    """Whether pins keep this transfer out of its sink, and keep another out of its source.

    For a stripe, the first is enough. The engine that answers has blocks for the whole prompt
    already, so it may be what those pins are waiting for.
    """

    def is_kept_out(transfer: Transfer) -> bool:
        sink, account = registry.get(transfer.load.sink), ledger[transfer.load.sink]
        if not sink or transfer.state is not State.ANNOUNCED:
            return False
        needed = sink.pinned_blocks + account.blocks_for(transfer.prompt_tokens)
        return min(needed, account.blocks) > account.total_blocks

    into_source = (other for other in live if other.load.sink == watched.lease.source.id)
    return is_kept_out(watched) and (watched.feeds_stripe or any(map(is_kept_out, into_source)))
