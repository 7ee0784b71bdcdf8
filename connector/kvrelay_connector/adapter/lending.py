"""Serves loans: transfers of whatever part of a prompt this engine has cached.

A loan comes as a request like any other, since nothing else wakes an idle engine, and only a
request brings vLLM's hashes of the prompt. But the request is not there to be computed:

1. vLLM passes over it for one step, at whose end the cached blocks are pinned and announced. So a
   loan waits neither in the engine's queue nor for a place in its batch.
2. Its prompt is then cut to one token, which is all that the loan costs the engine.

If a lower tier of the cache has more, the prompt is cut just past that instead. vLLM then loads
those blocks as it would for any request, and they are lent once the request is scheduled.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvrelay_connector.adapter.cached_prefix import CachedPrefix, longest_cached
from kvrelay_connector.adapter.endings import Endings
from kvrelay_connector.adapter.requests import has_only_token_ids, is_plain_text
from kvrelay_connector.layout.groups import Groups
from kvrelay_connector.state.leases import Leases
from kvrelay_core.engine_config import Ticket


@dataclass(slots=True)
class _Loan:
    request: Request
    most: int
    step: int
    """The loan ends at a multiple of this, which fills whole blocks on both engines."""
    is_loading: bool = False
    """Whether vLLM has been left to load the prefix from a lower tier."""


class Lending:
    """The loans that have been asked of one engine, until each is announced."""

    def __init__(self, pool: BlockPool, groups: Groups, endings: Endings, leases: Leases) -> None:
        self.in_lower_tiers: Callable[[Request, int], int | None] = lambda *_: 0
        """How many tokens past a cached prefix the lower tiers have, or None if not yet known."""
        self._pool = pool
        self._groups = groups
        self._endings = endings
        self._leases = leases
        self._loans: dict[str, _Loan] = {}

    def add(self, request: Request, ticket: Ticket) -> None:
        # The one token that is left of the prompt must not be part of an image.
        starts_in_text = all(feature.mm_position.offset for feature in request.mm_features)
        drops_media = self._endings.may_drop_media and starts_in_text
        if is_plain_text(request) or (has_only_token_ids(request) and drops_media):
            step = math.lcm(self._groups.cache_granularity, ticket.alignment or 1)
            # The sink must compute a token, even if it is a source in turn and its leg is shorter.
            end = min(self._endings.end_token(request) or 0, request.num_prompt_tokens - 1)
            if ticket.stripe:
                end = self._endings.stripe(request, ticket).stop
            most = max(end - 1, 0) // step * step
            self._loans[request.request_id] = _Loan(request, most, step)
        else:  # The gateway hangs up on hearing of this miss.
            self._leases.lend(request.request_id, 0, [])

    def holds_back(self, request_id: str) -> bool:
        """Whether vLLM must pass over the request, because its prompt has yet to be cut."""
        return (loan := self._loans.get(request_id)) is not None and not loan.is_loading

    def falls_short(self, request_id: str, tokens: int) -> bool:
        """vLLM is about to schedule a request with only its first `tokens` cached or loaded. If it
        is a loan that counted on more, hold it back to be cut again, lest vLLM compute the rest."""
        loan = self._loans.get(request_id)
        if loan is None or tokens >= loan.most:
            return False
        loan.most, loan.is_loading = tokens // loan.step * loan.step, False
        return True

    def forget(self, request_id: str) -> None:
        self._loans.pop(request_id, None)

    def prepare_step(self, step: SchedulerOutput) -> None:
        """Announce the loans that are ready. The step's grant makes their blocks readable, since
        vLLM enters a block in its cache as soon as it has scheduled the block's computation."""
        for request_id, loan in list(self._loans.items()):
            if not loan.is_loading:
                self._decide(loan)
            elif request_id in step.num_scheduled_tokens:
                self._lend(loan, self._find(loan))

    def _decide(self, loan: _Loan) -> None:
        cached = self._find(loan)
        is_wanted = loan.request.request_id in self._leases.growing_requests
        # A prompt that is cut within its media could not be computed if a tier's load failed.
        looks_further = is_wanted and cached.tokens < loan.most and is_plain_text(loan.request)
        more = self.in_lower_tiers(loan.request, cached.tokens) if looks_further else 0
        if more is None:
            return
        held = min(cached.tokens + more, loan.most) // loan.step * loan.step
        if held > cached.tokens:
            loan.most, loan.is_loading = held, True
            self._endings.cut(loan.request, held + max(self._endings.lookahead, 1))
        else:
            self._lend(loan, cached)
            self._endings.cut(loan.request, 1)

    def _find(self, loan: _Loan) -> CachedPrefix:
        hashes = loan.request.block_hashes
        return longest_cached(self._pool, self._groups, hashes, loan.most, loan.step)

    def _lend(self, loan: _Loan, cached: CachedPrefix) -> None:
        del self._loans[loan.request.request_id]
        self._leases.lend(loan.request.request_id, cached.tokens, cached.runs)
