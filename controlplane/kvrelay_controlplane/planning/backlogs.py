"""Whether a tenant's request should wait in our queue, rather than in an engine's.

An engine serves its queue in order of arrival, so one tenant's burst would delay every other
tenant. Our queue is fair. So engines are given only enough to keep them busy.
"""

import math
from collections.abc import Iterable

from kvrelay_controlplane.planning.plan import Candidate
from kvrelay_controlplane.planning.request import Request

LEAD_SECONDS = 0.05
"""An engine gets its next prompt this long before it is expected to finish those that it has."""
SPARE_SLOTS = 1 / 16
"""The share of an engine's slots that is kept for tenants with fewer requests running."""


def are_backlogged(now: float, computers: Iterable[Candidate]) -> bool:
    """Whether all of these instances have prompts enough to compute."""
    return all(it.wait - (now - it.account.progressed) > LEAD_SECONDS for it in computers)


def lack_slots(request: Request, answerers: Iterable[Candidate]) -> bool:
    """Whether none of these instances has a slot that the request's tenant may take."""

    def usable(slots: int) -> int:
        spare = math.ceil(SPARE_SLOTS * slots)
        return slots if request.tenant_running < spare else max(1, slots - spare)

    return all(it.account.streams >= usable(it.instance.slots) for it in answerers)
