"""A sink's wait for a prompt's KV, as its scheduler sees it.

A load holds no blocks until its first pull order shows that the source has admitted the request.
Otherwise two full pools could each be waiting for the other.

Once a load has blocks, only the workers can end it, by settling: until then something may be
writing to those blocks. A failed attempt leaves the load open, since the next may bring the rest.

A load expects the whole prompt, unless its first order says that it brings only a prefix: a
loan, or a head that leaves the tail to this engine. A stripe's load knows its end from the start.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kvrelay.v1 import connector_pb2 as pb
from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.layout.groups import Groups, Tables
from kvrelay_connector.state.effects import Effects
from kvrelay_connector.state.messages import (
    Begin,
    Checkpoint,
    Order,
    Progress,
    Result,
    Settled,
    Stop,
)
from kvrelay_connector.state.prompt import Prompt


@dataclass(slots=True)
class _Load:
    """A load waits, is `reserved` once it has blocks, may be `stopping`, and is then `finished`."""

    transfer_id: str
    prompt: Prompt
    prompt_end: int
    """Where a transfer of the whole prompt ends."""
    end_token: int
    """Where this one ends. It can only fall, and only until the load is reserved."""
    expires: float
    is_loan: bool = False
    is_synchronous: bool = False
    """Whether its request is computed while it arrives, as a stripe is, and so may finish first."""
    cached_tokens: int = 0
    tier_end: int = 0
    """Up to where the engine could load the prompt from a lower tier of its own cache."""
    attempt: int = 0
    """The latest attempt that has sent an order. Orders of earlier attempts are ignored."""
    failed_attempt: int = 0
    """The latest attempt whose failure has been reported, so that each is reported once."""
    progress: int = 0
    held_orders: list[Order] = field(default_factory=list)
    """The orders that came before the load had blocks. It is empty once the load is reserved."""
    steps_due: int = 0
    """How many steps have been scheduled while it had orders and no blocks."""
    reserved: bool = False
    stopping: bool = False
    finished: bool = False
    failure: types.Failure | None = None
    arrivals: dict[int, list[pb.ChunkArrived]] = field(default_factory=dict)
    """By a chunk's end, the reports of the ranks that have it, until all of them do."""
    settled_tokens: list[int] = field(default_factory=list)
    """For each rank that has settled, the token up to which it has the prompt."""

    @property
    def is_due(self) -> bool:
        """Whether it could begin. A stripe's load waits until all of it has been announced, so that
        the engine's thread only ever waits for steps that other engines have scheduled already."""
        if not self.is_synchronous:
            return bool(self.held_orders)
        chunks = (chunk for held in self.held_orders for chunk in held.order.chunks)
        return any(chunk.end_token == self.end_token for chunk in chunks)


class Loads:
    """The loads of one engine, by transfer id. It merges the results of the engine's `ranks`."""

    def __init__(self, groups: Groups, ranks: int, effects: Effects) -> None:
        self._groups = groups
        self._ranks = ranks
        self._effects = effects
        self._open: dict[str, _Load] = {}
        # The samples of an `n > 1` request share a load. One pulls, and the rest wait for it.
        self._by_request: dict[str, _Load] = {}

    def __bool__(self) -> bool:
        return bool(self._open)

    def progress(self) -> dict[str, int]:
        """For each open load, a counter that rises for as long as the load is moving."""
        return {transfer_id: load.progress for transfer_id, load in self._open.copy().items()}

    def count_step(self) -> bool:
        """Note that a step is scheduled, and say whether it passed over a load that could begin."""
        due = [load for load in self._open.values() if load.is_due]
        for load in due:
            load.steps_due += 1
        # One step does not count: the order may have come after that step's blocks were allocated.
        return any(load.steps_due > 1 for load in due)

    # From the engine.

    def open(
        self, request_id: str, transfer_id: str, prompt: Prompt, end_token: int, expires: float
    ) -> None:
        """Open a load, or let one more request share it. A request that names the same transfer
        with another prompt gets no load."""
        if transfer_id not in self._open:
            self._open[transfer_id] = _Load(transfer_id, prompt, end_token, end_token, expires)
            waiting = pb.LoadWaiting(transfer_id=transfer_id, prompt_tokens=end_token)
            self._effects.reports.append(pb.Report(load_waiting=waiting))
        load = self._open[transfer_id]
        if (load.prompt, load.prompt_end) == (prompt, end_token):
            self._by_request[request_id] = load

    def make_synchronous(self, request_id: str, start: int) -> None:
        """The request computes a stripe from `start` on, so its load brings all before that."""
        if load := self._by_request.get(request_id):
            load.is_synchronous, load.end_token = True, start

    def match(self, request_id: str, cached_tokens: int) -> int | None:
        """How many tokens past its cached prefix a request can pull, or None to ask again later."""
        load = self._by_request.get(request_id)
        if load is None or load.finished:
            return 0
        if load.reserved:
            return None
        load.cached_tokens = cached_tokens
        missing = load.end_token - cached_tokens
        if missing <= (0 if load.is_synchronous else self._groups.not_worth_pulling):
            # Computing this here is quicker than waiting for a whole prefill elsewhere.
            self._finish(load, arrived_tokens=cached_tokens, needed_tokens=cached_tokens)
            return 0
        return missing if load.is_due else None

    def compare_with_tier(self, request_id: str, tier_end: int) -> bool:
        """End the request's load, and say so, if what a lower tier lacks is not worth pulling.

        vLLM lets only one connector load a request, so a pull would bring the tier's part too.
        """
        if not self.expects(request_id) or (load := self._by_request[request_id]).reserved:
            return False
        load.tier_end = tier_end
        if load.end_token - tier_end <= self._groups.not_worth_pulling:
            self._finish(load, arrived_tokens=load.cached_tokens, needed_tokens=load.cached_tokens)
        return load.finished

    def is_synchronous(self, request_id: str) -> bool:
        """Whether the request has a synchronous load that has yet to end."""
        return self.expects(request_id) and self._by_request[request_id].is_synchronous

    def is_loan(self, request_id: str) -> bool:
        return (load := self._by_request.get(request_id)) is not None and load.is_loan

    def groups_filled(self, request_id: str) -> Sequence[int]:
        """The KV cache groups that the request's load fills. A lender has only the cached ones."""
        return self._groups.cacheable if self.is_loan(request_id) else range(len(self._groups))

    def start_of(self, request_id: str) -> tuple[str, int]:
        """The transfer that fills the request, and the first token that it brings."""
        load = self._by_request[request_id]
        return load.transfer_id, load.cached_tokens

    def end_token(self, request_id: str) -> int:
        return self._by_request[request_id].end_token

    def reserve(
        self,
        request_id: str,
        tables: Tables,
        checkpoint: Checkpoint | None = None,
        patience: float = 0.0,
    ) -> None:
        """The engine has allocated blocks for the last match. `Begin` explains `patience`."""
        load = self._by_request[request_id]
        load.reserved = True
        cached, end_token = load.cached_tokens, load.end_token
        filled = self.groups_filled(request_id)
        runs = self._groups.runs(tables, cached, end_token, end_token)
        runs = [run for run in runs if run.group in filled]
        begin = Begin(load.transfer_id, request_id, runs, cached, end_token, checkpoint, patience)
        self._effects.instructions += [begin, *load.held_orders]
        load.held_orders.clear()
        reserved = pb.LoadReserved(transfer_id=load.transfer_id, tokens_cached=load.cached_tokens)
        self._effects.reports.append(pb.Report(load_reserved=reserved))

    def put_off(self, request_id: str) -> None:
        """The request waits for its turn to be computed, which no freed block would give it."""
        if load := self._by_request.get(request_id):
            load.steps_due = 0

    def forgo(self, request_id: str) -> None:
        """End the request's load, because the engine has begun to compute the prompt itself."""
        if self.expects(request_id) and not (load := self._by_request[request_id]).reserved:
            reason, detail = types.FAILURE_REASON_NOT_TRANSFERABLE, "the engine takes no KV for it"
            self.stop(load.transfer_id, types.Failure(reason=reason, detail=detail))

    def expects(self, request_id: str) -> bool:
        """Whether the request has a load that has not finished."""
        return (load := self._by_request.get(request_id)) is not None and not load.finished

    def request_finished(self, request_id: str) -> None:
        load = self._by_request.pop(request_id, None)
        if load and not (load.is_synchronous and load.reserved):
            self.stop(load.transfer_id, types.Failure(reason=types.FAILURE_REASON_REQUEST_ENDED))

    # From the control plane.

    def order(self, order: pb.PullOrder, silence_timeout: float) -> None:
        load = self._open.get(order.transfer_id)
        if load is None or load.stopping or order.attempt < load.attempt:
            return
        load.attempt = order.attempt
        if order.prompt_digest != load.prompt.digest:
            detail = "the engines' tokens, media, adapters or salts differ: check chat templates"
            failure = types.Failure(reason=types.FAILURE_REASON_PROMPT_MISMATCH, detail=detail)
            self._fail_attempt(load, order.attempt, failure)
        elif load.reserved:
            self._effects.instructions.append(Order(order, silence_timeout))
        else:
            load.end_token = min(load.end_token, order.end_token or load.prompt_end)
            load.is_loan = load.end_token < load.prompt_end and not order.is_head
            load.held_orders.append(Order(order, silence_timeout))

    def stop(self, transfer_id: str, failure: types.Failure | None = None) -> None:
        """Keep what has arrived, and let the engine compute the rest."""
        load = self._open.get(transfer_id)
        if load is None or load.stopping:
            return
        load.stopping, load.failure = True, failure
        if load.reserved:
            self._effects.instructions.append(Stop(transfer_id))
        else:
            self._finish(load, load.cached_tokens, max(load.cached_tokens, load.end_token))

    def renew(self, transfer_ids: Iterable[str], expires: float) -> None:
        for transfer_id in transfer_ids:
            if load := self._open.get(transfer_id):
                load.expires = expires

    def expire(self, now: float) -> None:
        for load in [load for load in self._open.values() if load.expires <= now]:
            reason, detail = types.FAILURE_REASON_CONTROL_PLANE_LOST, "nobody renewed the load"
            self.stop(load.transfer_id, types.Failure(reason=reason, detail=detail))

    # From the workers.

    def record(self, result: Result) -> int | None:
        """Take in one rank's result. If that ends its load, return the token up to which the load's
        blocks now have the prompt, or 0 if nothing that was pulled can be used."""
        load = self._open[result.transfer_id]
        match result:
            case Progress():
                load.progress += 1
            case pb.PullFailed():
                self._fail_attempt(load, result.attempt, result.failure)
            case pb.ChunkArrived():
                arrivals = load.arrivals.setdefault(result.timeline.end_token, [])
                arrivals.append(result)
                if len(arrivals) == self._ranks:
                    del load.arrivals[result.timeline.end_token]
                    result.bytes_pulled = sum(arrival.bytes_pulled for arrival in arrivals)
                    self._effects.reports.append(pb.Report(chunk_arrived=result))
            case Settled():
                load.settled_tokens.append(result.arrived_tokens)
                if len(load.settled_tokens) == self._ranks:
                    kept = self._kept_tokens(load)
                    self._finish(load, kept, load.end_token)
                    return kept if kept > load.cached_tokens else 0
        return None

    def _kept_tokens(self, load: _Load) -> int:
        """How much of a settled load the engine can use."""
        arrived = min(load.settled_tokens)
        usable = arrived == load.end_token or self._groups.keeps_prefix
        return arrived if usable else load.cached_tokens

    def _fail_attempt(self, load: _Load, attempt: int, failure: types.Failure) -> None:
        if attempt > load.failed_attempt:
            load.failed_attempt = attempt
            failed = pb.PullFailed(transfer_id=load.transfer_id, attempt=attempt, failure=failure)
            self._effects.reports.append(pb.Report(pull_failed=failed))

    def _finish(self, load: _Load, arrived_tokens: int, needed_tokens: int) -> None:
        load.finished = True
        del self._open[load.transfer_id]
        loaded = 0 if load.reserved else max(0, load.tier_end - load.cached_tokens)
        finished = pb.LoadFinished(
            transfer_id=load.transfer_id,
            prompt_tokens=load.prompt_end,
            tokens_cached=load.cached_tokens,
            tokens_loaded=loaded,
            tokens_pulled=arrived_tokens - load.cached_tokens,
            tokens_recomputed=max(0, needed_tokens - arrived_tokens - loaded),
            failure=load.failure if arrived_tokens < needed_tokens else None,
        )
        self._effects.reports.append(pb.Report(load_finished=finished))
