"""A source's promise that announced blocks keep their bytes for as long as their lease lives.

A lease pins blocks with references of its own, so they outlive their request's preemption, abort or
finish. It ends when the control plane releases it or stops renewing it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.connector_pb2 import ChunkAnnounced, LeaseEnded, Report
from kvrelay_connector.layout.groups import Groups, Tables
from kvrelay_connector.state.effects import Effects
from kvrelay_connector.state.messages import Checkpoint, Grant, Revoke, Vouch
from kvrelay_connector.state.prompt import Prompt
from kvrelay_core.engine_config import Ticket


class BlockPinner(Protocol):
    """The part of an engine's block pool that leases use."""

    def pin(self, block_ids: Sequence[int]) -> None: ...

    def unpin(self, block_ids: Sequence[int]) -> None: ...

    def free(self) -> int:
        """How many blocks nothing holds."""


@dataclass(slots=True)
class _Lease:
    ticket: Ticket
    prompt: Prompt
    prompt_end: int
    """Where a transfer of the whole prompt ends."""
    end_token: int
    """Where this one ends, which for a loan, a head or a stripe is earlier."""
    request_id: str
    expires: float
    announced_tokens: int = 0
    """The end of the last announced chunk. It only rises, up to `end_token`."""
    pins: list[int] = field(default_factory=list)
    is_confirmed: bool = True
    """False from a chunk that is computed during a synchronous load, until that load has ended."""

    @property
    def whole(self) -> bool:
        return self.announced_tokens == self.end_token


class Leases:
    """The leases of one engine. A lease is growing until it has announced its `end_token`."""

    def __init__(self, pool: BlockPinner, groups: Groups, effects: Effects) -> None:
        self._pool = pool
        self._groups = groups
        self._effects = effects
        self._by_id: dict[str, _Lease] = {}
        self._growing: dict[str, _Lease] = {}  # By request id, until all is announced.
        self._revoked_pins: list[int] = []
        self.pinned_blocks = 0
        """The pins of all live leases, and those of ended leases that `unpin_revoked` will free."""

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def ids(self) -> list[str]:
        return list(self._by_id)

    @property
    def growing_requests(self) -> list[str]:
        """The requests that have more to announce."""
        return list(self._growing)

    @property
    def will_free_blocks(self) -> bool:
        """Whether blocks will come back without this engine computing anything more."""
        return len(self._by_id) > len(self._growing)

    def open(
        self, request_id: str, ticket: Ticket, prompt: Prompt, end_token: int, expires: float
    ) -> None:
        if ticket.lease_id not in self._by_id:
            lease = _Lease(ticket, prompt, end_token, end_token, request_id, expires)
            self._by_id[ticket.lease_id] = self._growing[request_id] = lease

    def end_early(self, request_id: str, end_token: int) -> None:
        """The lease ends before the prompt does. Call this before its first announcement."""
        if lease := self._growing.get(request_id):
            lease.end_token = end_token

    def announce(
        self,
        request_id: str,
        computed_tokens: int,
        tables: Tables,
        step_tokens: int,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """Pin and announce what the coming step adds, which ends at `computed_tokens`.

        Only positions past the last announcement are taken from the tables. A request that was
        preempted and resumes in other blocks thus leaves its earlier chunks as they were.

        A chunk holds one state at most, which is the state at its end. So a step that runs past the
        `checkpoint` is announced as two chunks. `step_tokens` is what the step computes over all
        requests, from which the control plane learns the engine's speed.
        """
        lease, size = self._growing[request_id], self._groups.block_size
        start, end_token = lease.announced_tokens, lease.end_token
        # A partial block is held back, because the next step would write to it during a read.
        stop = end_token if computed_tokens >= end_token else computed_tokens // size * size
        if checkpoint and start < checkpoint.tokens <= min(stop, end_token - 1):
            runs = self._groups.runs(tables, start, checkpoint.tokens, end_token)
            self._add_chunk(lease, checkpoint.tokens, [*runs, *checkpoint.blocks], step_tokens)
            start = checkpoint.tokens
        if start < stop:
            self._add_chunk(
                lease, stop, self._groups.runs(tables, start, stop, end_token), step_tokens
            )

    def doubt(self, request_id: str) -> None:
        """The request's next chunk will be computed from KV that has no receipt yet."""
        self._growing[request_id].is_confirmed = False

    def resolve_doubts(self, *, is_right: bool) -> None:
        """That KV has its receipt, or else never will."""
        for lease in [lease for lease in self._by_id.values() if not lease.is_confirmed]:
            if is_right:
                lease.is_confirmed = True
                self._effects.instructions.append(Vouch(lease.ticket.lease_id))
            else:
                reason, detail = types.FAILURE_REASON_PREFILL_FAILED, "the stripe before was lost"
                self._end(lease, types.Failure(reason=reason, detail=detail))

    def lend(self, request_id: str, end_token: int, runs: list[types.BlockRun]) -> None:
        """Pin and announce, as the lease's only chunk, the blocks that cache its first tokens."""
        if (lease := self._growing.get(request_id)) is None:
            return
        if end_token:
            lease.end_token = end_token
            self._add_chunk(lease, end_token, runs, step_tokens=0)
        else:
            detail = "its engine has cached no point from which the prompt could be resumed"
            self._end(lease, types.Failure(reason=types.FAILURE_REASON_NOT_CACHED, detail=detail))

    def _add_chunk(
        self, lease: _Lease, stop: int, runs: list[types.BlockRun], step_tokens: int
    ) -> None:
        chunk = types.Chunk(start_token=lease.announced_tokens, end_token=stop, blocks=runs)
        block_ids = [block_id for run in runs for block_id in run.block_ids]
        self._pool.pin(block_ids)
        lease.pins += block_ids
        self.pinned_blocks += len(block_ids)
        lease.announced_tokens = stop
        if lease.whole:
            del self._growing[lease.request_id]

        ticket = lease.ticket
        announced = ChunkAnnounced(
            transfer_id=ticket.transfer_id,
            lease_id=ticket.lease_id,
            prompt_tokens=lease.prompt_end,
            end_token=lease.end_token if lease.end_token < lease.prompt_end else 0,
            prompt_digest=lease.prompt.digest,
            chunk=chunk,
            step_tokens=step_tokens if lease.is_confirmed else 0,
        )
        grant = Grant(ticket.lease_id, ticket.read_token, chunk, lease.is_confirmed)
        self._effects.instructions.append(grant)
        self._effects.reports.append(Report(chunk_announced=announced))

    def cut_short(
        self,
        request_id: str,
        why: str,
        reason: types.FailureReason.ValueType = types.FAILURE_REASON_PREFILL_FAILED,
    ) -> None:
        """The request will announce no more, so end its lease unless that is whole."""
        if lease := self._growing.get(request_id):
            detail = f"{why} after {lease.announced_tokens} of {lease.end_token} tokens"
            self._end(lease, types.Failure(reason=reason, detail=detail))

    def renew(self, lease_ids: Iterable[str], expires: float) -> None:
        for lease_id in lease_ids:
            if lease := self._by_id.get(lease_id):
                lease.expires = expires

    def release(self, lease_id: str) -> None:
        if lease := self._by_id.get(lease_id):
            self._end(lease)

    def expire(self, now: float) -> None:
        for lease in [lease for lease in self._by_id.values() if lease.expires <= now]:
            detail = "nobody renewed the lease"
            self._end(lease, types.Failure(reason=types.FAILURE_REASON_LEASE_LAPSED, detail=detail))

    def unpin_revoked(self) -> None:
        """Give back the blocks of ended leases. Call this once a step's blocks are allocated.

        1. Step N carries the revocation, and none of these blocks can be part of it.
        2. Step N + 1 is the first that can write to them.
        3. So a read that is confirmed before the revocation has seen no foreign byte.
        """
        if self._revoked_pins:
            self._pool.unpin(self._revoked_pins)
            self.pinned_blocks -= len(self._revoked_pins)
            self._revoked_pins = []

    def _end(self, lease: _Lease, failure: types.Failure | None = None) -> None:
        ticket = lease.ticket
        del self._by_id[ticket.lease_id]
        self._growing.pop(lease.request_id, None)
        self._effects.instructions.append(Revoke(ticket.lease_id))
        self._revoked_pins += reversed(lease.pins)  # So that the pool evicts the prefix last.
        if failure is not None:
            ended = LeaseEnded(
                transfer_id=ticket.transfer_id, lease_id=ticket.lease_id, failure=failure
            )
            self._effects.reports.append(Report(lease_ended=ended))
