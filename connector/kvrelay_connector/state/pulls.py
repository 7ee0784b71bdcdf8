"""What a sink's worker is writing into its KV cache.

A pull takes one chunk at a time, in token order, so what has arrived is always a prefix, which is
all that vLLM can keep after a failure. Each rank tracks its own prefix, and skips whatever a later
attempt announces again.

A chunk may come from several of the source's ranks, with a fetch for each. It has arrived once each
of them has given a receipt, and the next chunk begins only when all those fetches have ended.

A *synchronous* pull is read by a step while it arrives: see `stripes.py`. It has one attempt, and
delivers either everything or nothing.
"""

import functools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.connector_pb2 import ChunkArrived, PullFailed, PullOrder
from kvrelay.v1.kv_pb2 import Read
from kvrelay_connector.layout.ranges import CacheMap
from kvrelay_connector.layout.read_plan import RankRead, ReadPlan, topology_of
from kvrelay_connector.state.arrivals import merge_deliveries
from kvrelay_connector.state.fetch import Delivery, Fetch
from kvrelay_connector.state.messages import Begin, Order, Progress, Result, Settled
from kvrelay_core.timing import duration

_REMEMBERED_PLANS = 256


@dataclass(slots=True)
class _Pull:
    """One rank's part of a load."""

    load: Begin
    started: float
    arrived_tokens: int
    """Every token before this is cached or has a receipt. It is at most `load.end_token`."""
    order: Order | None = None
    """The first order of the latest attempt."""
    chunks: dict[int, types.Chunk] = field(default_factory=dict)
    """The latest attempt's chunks that have yet to arrive, by their end tokens."""
    failed: bool = False
    """Whether the latest attempt has failed, so that nothing is fetched until the next."""
    stopping: bool = False
    fetches: set[Fetch] = field(default_factory=set)
    """The current chunk's fetches that are still running."""
    deliveries: dict[Fetch, Delivery] | None = None
    """The current chunk's completed fetches, or None once one of its fetches has failed."""
    fetching_checkpoint: bool = False
    has_checkpoint: bool = False
    unused_layers: set[int] | None = None
    """While a step is computing from a synchronous pull, the layers that it has yet to reach."""

    @property
    def attempt(self) -> int:
        return self.order.order.attempt if self.order else 0

    @property
    def over(self) -> bool:
        return self.stopping or self.arrived_tokens == self.load.end_token

    def has_layer(self, layer: int) -> bool:
        """Whether the layer is in memory for every token, with or without a receipt."""
        end_token = self.load.end_token
        arrived = [
            fetch.read.chunk.end_token == end_token and layer in fetch.layers_arrived
            for fetch in self.fetches
        ]
        return self.arrived_tokens == end_token or (bool(arrived) and all(arrived))

    def add_chunks(self, order: PullOrder) -> None:
        self.chunks |= {chunk.end_token: chunk for chunk in order.chunks}

    def take_progress(self) -> bool:
        # A fetch that has already delivered may be the only one that moved since the last call.
        moved = [fetch.take_progress() for fetch in (*self.fetches, *(self.deliveries or ()))]
        return any(moved)

    def cancel_fetches(self) -> None:
        for fetch in self.fetches:
            fetch.cancel()


class Pulls:
    """Turns pull orders into fetches, and their outcomes into results for the scheduler."""

    def __init__(self, cache: CacheMap, tp_rank: int) -> None:
        self._cache = cache
        self._tp_rank = tp_rank
        self._topology = topology_of([cache.description])
        self._block_sizes = {page.group: page.block_size for page in self._topology.formats}
        self._states = {
            page.group for page in self._topology.formats if page.retention == types.RETENTION_STATE
        }
        self._plan = functools.lru_cache(_REMEMBERED_PLANS)(self._new_plan)
        self._pulls: dict[str, _Pull] = {}
        self._results: list[Result] = []
        self._in_step: list[_Pull] = []
        """The synchronous pulls that the current step computes from."""

    def begin(self, now: float, load: Begin) -> None:
        pull = self._pulls[load.transfer_id] = _Pull(load, now, load.cached_tokens)
        if load.patience:
            pull.unused_layers = set(range(len(self._cache)))
            self._in_step.append(pull)

    def is_ready(self, layer: int) -> bool:
        """Whether the step can go on to this layer: it has arrived, or else it never will."""
        return all(pull.stopping or pull.has_layer(layer) for pull in self._in_step)

    def use(self, layer: int) -> None:
        """The step reads this layer now, whether or not it has arrived."""
        for pull in self._in_step:
            if pull.unused_layers is not None and pull.has_layer(layer):
                pull.unused_layers.discard(layer)
            elif not pull.stopping:
                detail = f"the step had waited {pull.load.patience:g} s, and lacked layer {layer}"
                self._fail(pull, types.Failure(reason=types.FAILURE_REASON_STALLED, detail=detail))

    def end_step(self) -> None:
        """A layer without a hook, as in a full CUDA graph, may have been read before it arrived."""
        while self._in_step:
            pull = self._in_step.pop()
            if pull.unused_layers and not pull.stopping:
                reason, detail = types.FAILURE_REASON_INTERNAL, "vLLM did not wait for each layer"
                self._fail(pull, types.Failure(reason=reason, detail=detail))
            pull.unused_layers = None

    def order(self, order: Order) -> None:
        pull = self._pulls.get(order.order.transfer_id)
        if pull is None or order.order.attempt < pull.attempt:
            return
        if order.order.attempt > pull.attempt:
            pull.order, pull.chunks, pull.failed = order, {}, False
            pull.cancel_fetches()
        pull.add_chunks(order.order)

    def extend(self, order: PullOrder) -> None:
        """Take the chunks of an order that has come straight from the sidecar, ahead of its step.

        The connector's scheduler has not checked this order, so it is used only if it continues an
        attempt that the scheduler has passed on. Any other is dropped, and comes again with a step.
        """
        pull = self._pulls.get(order.transfer_id)
        if pull and pull.order and _attempt_of(order) == _attempt_of(pull.order.order):
            pull.add_chunks(order)

    def stop(self, transfer_id: str) -> None:
        if pull := self._pulls.get(transfer_id):
            pull.stopping = True
            pull.cancel_fetches()

    def stop_all(self) -> None:
        for transfer_id in self._pulls:
            self.stop(transfer_id)

    def start_fetches(self) -> Iterator[Fetch]:
        """The reads that can begin. The caller must end each with `delivered` or `failed`."""
        for pull in self._pulls.values():
            if pull.order and pull.chunks and not (pull.fetches or pull.failed or pull.over):
                try:
                    fetches = self._next_fetches(pull, pull.order)
                except ValueError as error:
                    detail = f"the pull order does not fit this engine: {error}"
                    failure = types.Failure(reason=types.FAILURE_REASON_INTERNAL, detail=detail)
                    self._fail(pull, failure)
                else:
                    pull.fetches, pull.deliveries = set(fetches), {}
                    yield from fetches

    def delivered(self, fetch: Fetch, delivery: Delivery) -> None:
        pull = self._pulls[fetch.transfer_id]
        pull.fetches.remove(fetch)
        if pull.deliveries is None:
            return
        pull.deliveries[fetch] = delivery
        if pull.fetches:
            return
        pull.arrived_tokens = fetch.read.chunk.end_token
        pull.has_checkpoint |= pull.fetching_checkpoint
        kept_tokens = self._kept_tokens(pull)
        pull.chunks = {end: chunk for end, chunk in pull.chunks.items() if end > kept_tokens}
        last = pull.arrived_tokens == pull.load.end_token
        self._results.append(merge_deliveries(pull.deliveries, self._cache, pull.started, last))

    def failed(self, fetch: Fetch, failure: types.Failure) -> None:
        pull = self._pulls[fetch.transfer_id]
        pull.fetches.remove(fetch)
        pull.deliveries = None
        if not fetch.cancelled:
            self._fail(pull, failure)

    @property
    def has_news(self) -> bool:
        """Whether any pull has more to report than its progress."""
        return bool(self._results) or any(map(self._can_settle, self._pulls.values()))

    def youngest_age(self, now: float) -> float:
        return min((now - pull.started for pull in self._pulls.values()), default=0.0)

    def take_results(self, now: float) -> list[Result]:
        results, self._results = self._results, []
        for result in results:
            if isinstance(result, ChunkArrived):
                result.elapsed_ms = (now - self._pulls[result.transfer_id].started) * 1000
        for transfer_id, pull in list(self._pulls.items()):
            if pull.take_progress():
                results.append(Progress(transfer_id))
            if self._can_settle(pull):
                results.append(self._settle(pull))
        return results

    def _fail(self, pull: _Pull, failure: types.Failure) -> None:
        pull.failed = True
        pull.stopping |= bool(pull.load.patience)
        pull.cancel_fetches()
        transfer_id = pull.load.transfer_id
        self._results.append(
            PullFailed(transfer_id=transfer_id, attempt=pull.attempt, failure=failure)
        )

    def _can_settle(self, pull: _Pull) -> bool:
        # Settling hands the blocks back, and a cancelled fetch may still be writing to them.
        return pull.over and not pull.fetches and pull.unused_layers is None

    def _settle(self, pull: _Pull) -> Settled:
        load, kept_tokens = pull.load, self._kept_tokens(pull)
        del self._pulls[load.transfer_id]
        if load.patience:
            kept_tokens = load.cached_tokens if pull.stopping else kept_tokens
            return Settled(load.transfer_id, load.request_id, kept_tokens, [], is_synchronous=True)
        missing: list[int] = []
        for run in load.blocks if kept_tokens < load.end_token else ():
            filled = kept_tokens // self._block_sizes[run.group] - run.first_index
            missing += run.block_ids[0 if run.group in self._states else max(filled, 0) :]
        has_checkpoint = pull.has_checkpoint and kept_tokens == load.end_token
        return Settled(load.transfer_id, load.request_id, kept_tokens, missing, has_checkpoint)

    def _kept_tokens(self, pull: _Pull) -> int:
        """The tokens that have arrived, rounded down to this engine's blocks unless that is all of
        them. A source with smaller blocks can end a chunk in the middle of one."""
        arrived = pull.arrived_tokens
        if arrived == pull.load.end_token:
            return arrived
        return max(arrived - arrived % self._topology.block_size, pull.load.cached_tokens)

    def _next_fetches(self, pull: _Pull, instruction: Order) -> list[Fetch]:
        order, load = instruction.order, pull.load
        turn = zlib.crc32(load.transfer_id.encode()) % (order.topology.tp_size or 1)
        plan = self._plan(order.topology.SerializeToString(), turn)
        if pull.arrived_tokens % plan.alignment:
            # This source has larger blocks than the last attempt's, so it must start earlier. The
            # tokens that it writes again must not count as arrived in the meantime.
            pull.arrived_tokens = self._kept_tokens(pull)
        start = pull.arrived_tokens
        chunk = next(
            (c for c in pull.chunks.values() if c.start_token <= start < c.end_token), None
        )
        if chunk is None:
            return []
        with_checkpoint = self._blocks_with_checkpoint(load, chunk)
        pull.fetching_checkpoint = bool(with_checkpoint)
        with_states = pull.fetching_checkpoint or chunk.end_token == load.end_token
        parts = plan.parts(chunk, start, with_checkpoint or load.blocks, with_states)
        return [_fetch(load, instruction, part) for part in parts]

    def _blocks_with_checkpoint(self, load: Begin, chunk: types.Chunk) -> list[types.BlockRun]:
        """Where a chunk goes if it ends with the checkpoint that the load wants, or else []."""
        wanted = load.checkpoint
        has_states = any(run.group in self._states for run in chunk.blocks)
        if not (wanted and has_states and chunk.end_token == wanted.tokens):
            return []
        return [*(run for run in load.blocks if run.group not in self._states), *wanted.blocks]

    def _new_plan(self, topology: bytes, turn: int) -> ReadPlan:
        return ReadPlan(types.Topology.FromString(topology), self._topology, self._tp_rank, turn)


def _attempt_of(order: PullOrder) -> tuple[int, str, bytes]:
    return order.attempt, order.lease_id, order.prompt_digest


def _fetch(load: Begin, instruction: Order, part: RankRead) -> Fetch:
    order = instruction.order
    address = next((r.address for r in order.ranks if (r.pp, r.tp) == part.place), None)
    if address is None:
        raise ValueError("it has no address for stage {}, rank {}".format(*part.place))
    gates = {types.OVERLAP_CHUNK: part.chunk.end_token, types.OVERLAP_NONE: load.end_token}
    read = Read(
        lease_id=order.lease_id,
        read_token=order.read_token,
        incarnation=order.incarnation,
        chunk=part.chunk,
        slices=part.slices,
        after_tokens=gates.get(order.overlap, 0),
        checksum=order.checksum,
        silence_timeout=duration(instruction.silence_timeout),
    )
    return Fetch(order.transfer_id, order.attempt, address, read, part.target, order.transport)
