"""What a decode worker is writing into its KV cache.

A pull takes one chunk at a time, in token order, so what has arrived is always a prefix: the one
thing that vLLM can keep after a failure. Each rank tracks its own prefix, and skips whatever a
later attempt offers again.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.connector_pb2 import ChunkArrived, PullFailed
from kvrelay.v1.kv_pb2 import Read
from kvrelay_connector.chunks import blocks_between, tail_of
from kvrelay_connector.messages import Begin, Order, Progress, Result, Settled
from kvrelay_connector.transport.base import Delivery, Fetch
from kvrelay_core.timing import duration


@dataclass(slots=True)
class _Pull:
    load: Begin
    started: float
    arrived_tokens: int
    order: Order | None = None  # The latest attempt's first.
    chunks: list[types.Chunk] = field(default_factory=list)
    failed: bool = False
    stopping: bool = False
    fetch: Fetch | None = None

    @property
    def attempt(self) -> int:
        return self.order.order.attempt if self.order else 0

    @property
    def over(self) -> bool:
        return self.stopping or self.arrived_tokens == self.load.prompt_tokens


class Pulls:
    def __init__(self, tp_rank: int, block_size: int) -> None:
        self._tp_rank = tp_rank
        self._block_size = block_size
        self._pulls: dict[str, _Pull] = {}
        self._results: list[Result] = []

    def begin(self, now: float, load: Begin) -> None:
        self._pulls[load.transfer_id] = _Pull(load, now, load.cached_tokens)

    def order(self, order: Order) -> None:
        pull = self._pulls.get(order.order.transfer_id)
        if pull is None or order.order.attempt < pull.attempt:
            return
        if order.order.attempt > pull.attempt:
            pull.order, pull.chunks, pull.failed = order, [], False
            if pull.fetch:
                pull.fetch.cancel()
        pull.chunks += order.order.chunks

    def stop(self, transfer_id: str) -> None:
        if pull := self._pulls.get(transfer_id):
            pull.stopping = True
            if pull.fetch:
                pull.fetch.cancel()

    def stop_all(self) -> None:
        for transfer_id in self._pulls:
            self.stop(transfer_id)

    def start_fetches(self) -> Iterator[Fetch]:
        """The reads that can begin. Each is owed a call of `delivered` or `failed`."""
        for pull in self._pulls.values():
            if pull.order and not (pull.fetch or pull.failed or pull.over):
                tails = (tail_of(c, pull.arrived_tokens, self._block_size) for c in pull.chunks)
                if (chunk := next((tail for tail in tails if tail is not None), None)) is not None:
                    pull.fetch = self._fetch(pull.load, pull.order, chunk)
                    yield pull.fetch

    def delivered(self, fetch: Fetch, delivery: Delivery) -> None:
        pull = self._pulls[fetch.transfer_id]
        pull.fetch, pull.arrived_tokens = None, fetch.read.chunk.end_token
        pull.chunks = [chunk for chunk in pull.chunks if chunk.end_token > pull.arrived_tokens]
        arrived = ChunkArrived(
            transfer_id=fetch.transfer_id,
            attempt=fetch.attempt,
            bytes_pulled=delivery.size,
            timeline=delivery.timeline(fetch.read.chunk, origin=pull.started),
        )
        if pull.arrived_tokens == pull.load.prompt_tokens:
            arrived.exposed_ms = min(delivery.receipt.layer_computed_ago_ms, default=0)
        self._results.append(arrived)

    def failed(self, fetch: Fetch, failure: types.Failure) -> None:
        pull = self._pulls[fetch.transfer_id]
        pull.fetch = None
        if not fetch.cancelled:
            pull.failed = True
            self._results.append(
                PullFailed(transfer_id=fetch.transfer_id, attempt=fetch.attempt, failure=failure)
            )

    def take_results(self, now: float) -> list[Result]:
        results, self._results = self._results, []
        for result in results:
            if isinstance(result, ChunkArrived):
                result.elapsed_ms = (now - self._pulls[result.transfer_id].started) * 1000
        for transfer_id, pull in list(self._pulls.items()):
            if pull.fetch and pull.fetch.take_progress():
                results.append(Progress(transfer_id))
            if self._can_settle(pull):
                results.append(self._settle(pull))
        return results

    def _can_settle(self, pull: _Pull) -> bool:
        # Settling hands the blocks back, and a cancelled fetch may still be writing to them.
        return pull.over and pull.fetch is None

    def _settle(self, pull: _Pull) -> Settled:
        load, arrived = pull.load, pull.arrived_tokens
        del self._pulls[load.transfer_id]
        whole = arrived == load.prompt_tokens
        missing = [] if whole else self._blocks(load, arrived, load.prompt_tokens)
        return Settled(load.transfer_id, load.request_id, arrived, missing)

    def _fetch(self, load: Begin, instruction: Order, chunk: types.Chunk) -> Fetch:
        order = instruction.order
        gates = {types.OVERLAP_CHUNK: chunk.end_token, types.OVERLAP_NONE: load.prompt_tokens}
        read = Read(
            lease_id=order.lease_id,
            read_token=order.read_token,
            incarnation=order.incarnation,
            chunk=chunk,
            after_tokens=gates.get(order.overlap, 0),
            checksum=order.checksum,
            silence_timeout=duration(instruction.silence_timeout),
        )
        address = next((rank.address for rank in order.ranks if rank.tp == self._tp_rank), "")
        block_ids = self._blocks(load, chunk.start_token, chunk.end_token)
        return Fetch(order.transfer_id, order.attempt, address, read, block_ids)

    def _blocks(self, load: Begin, start_token: int, end_token: int) -> list[int]:
        return blocks_between(load.block_ids, start_token, end_token, self._block_size)
