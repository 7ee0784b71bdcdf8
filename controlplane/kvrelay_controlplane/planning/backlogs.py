"""Whether a tenant's request should wait in our queue, rather than in an engine's.

An engine serves its queue in order of arrival, so one tenant's burst would delay every other
tenant. Our queue is fair. So engines are given only enough to keep them busy.
"""

import math

from kvrelay.v1.types_pb2 import ROLE_PREFILL
from kvrelay_controlplane.fleet.candidates import DECODE, PREFILL, CandidateSet
from kvrelay_controlplane.planning.pair_search import PairSearch
from kvrelay_controlplane.planning.plan import Candidate, Leg, Plan

LEAD_SECONDS = 0.05
"""An engine gets its next prompt this long before it is expected to finish those that it has."""
SPARE_SLOTS = 1 / 16
"""The share of an engine's slots that is kept for tenants with fewer requests running."""


def is_held(
    now: float,
    search: PairSearch,
    plan: Plan,
    prefills: list[CandidateSet],
    decodes: list[CandidateSet],
) -> bool:
    """Whether every instance that could take the place of the plan's own is busy.

    While one is free, another tenant could use that, and this request may queue where it likes.
    """

    def like(leg: Leg) -> list[Candidate]:
        is_prefill = leg is not plan.legs[-1] or leg.instance.role == ROLE_PREFILL
        phase, sets = (PREFILL, prefills) if is_prefill else (DECODE, decodes)
        return [leg.candidate, *search.shortlist(phase, sets, search.request.avoid)]

    def has_slot(it: Candidate) -> bool:
        spare = math.ceil(SPARE_SLOTS * (slots := it.instance.slots))
        may_take_spare = search.request.tenant_running < spare
        return it.account.streams < (slots if may_take_spare else max(1, slots - spare))

    def wants_prompt(it: Candidate) -> bool:
        return it.wait - (now - it.account.progressed) <= LEAD_SECONDS

    computing = next(leg for leg in plan.legs if not leg.cached_only)
    return not (any(map(has_slot, like(plan.legs[-1]))) and any(map(wants_prompt, like(computing))))
