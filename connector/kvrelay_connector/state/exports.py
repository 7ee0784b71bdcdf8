"""Which blocks a source's worker lets sinks read, and when each layer of them is ready."""

import hmac
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvrelay.v1.kv_pb2 import Read, Receipt
from kvrelay.v1.types_pb2 import FAILURE_REASON_LEASE_LAPSED, BlockRun, Chunk
from kvrelay_connector.layout.ranges import CacheMap, Selection, run_of
from kvrelay_connector.state.errors import ReadError
from kvrelay_connector.state.messages import Grant

_REMEMBERED_REVOCATIONS = 1024


@dataclass(slots=True)
class Step:
    """One forward pass, with the time at which each of its layers was computed.

    A prefix hit may be a block that another request fills in the same pass, so even a cached chunk
    becomes readable only as its step advances.
    """

    started: float
    computed: dict[int, float] = field(default_factory=dict)
    finished: bool = False


@dataclass(frozen=True, slots=True)
class _GrantedChunk:
    chunk: Chunk
    step: Step


@dataclass(slots=True)
class _Export:
    """A worker's copy of one lease: its token, and the chunks granted so far, in token order."""

    read_token: str = field(repr=False)
    grants: list[_GrantedChunk] = field(default_factory=list)
    revoked: bool = False
    unconfirmed_from: float = math.inf
    """The first token that may have been computed from KV without a receipt."""

    def chunk_reaching(self, token: int) -> _GrantedChunk | None:
        return next((granted for granted in self.grants if granted.chunk.end_token >= token), None)


@dataclass(frozen=True, slots=True)
class Reading:
    """One permitted read of one chunk. Its methods raise ReadError once the lease has ended."""

    selection: Selection
    _end_token: int
    _after_tokens: int
    _export: _Export
    _step: Step

    def first_ready(self, layers: Iterable[int]) -> int | None:
        """The first of these layers that may be read now, if any."""
        self._check_lease()
        if self._after_tokens:
            gate = self._export.chunk_reaching(self._after_tokens)
            if gate is None or not gate.step.finished:
                return None
        return next(filter(self._step.computed.__contains__, layers), None)

    def confirm(self, now: float) -> Receipt | None:
        """Issue the receipt, once the last byte is in the sink's memory. The lease still holds, so
        no byte can have changed during the read. None while the chunk awaits its `Vouch`."""
        self._check_lease()
        if self._end_token > self._export.unconfirmed_from:
            return None
        layers, computed = self.selection.layers, self._step.computed
        if not computed.keys() >= set(layers):
            raise _refusal("the read ended before its layers were computed")
        return Receipt(
            compute_start_ago_ms=(now - self._step.started) * 1000,
            layer_computed_ago_ms=[(now - computed[layer]) * 1000 for layer in layers],
        )

    def _check_lease(self) -> None:
        if self._export.revoked:
            raise _refusal("the lease ended during the read")


class Exports:
    """Checks each read against the leases that the scheduler has granted and not revoked."""

    def __init__(self, incarnation: str, cache: CacheMap) -> None:
        self._incarnation = incarnation
        self._cache = cache
        self._by_lease: dict[str, _Export] = {}
        # A read of one of these leases is refused at once, and does not wait for a grant.
        self._revoked: deque[str] = deque(maxlen=_REMEMBERED_REVOCATIONS)
        self.step: Step | None = None
        """The engine's current step, or None if it has brought no grant."""
        self.layers_computed = 0
        """Rises with every layer of every step, which shows waiting sinks that the engine runs."""

    def grant(self, now: float, grant: Grant) -> None:
        self.step = self.step or Step(now)
        export = self._by_lease.setdefault(grant.lease_id, _Export(grant.read_token))
        export.grants.append(_GrantedChunk(grant.chunk, self.step))
        if not grant.is_confirmed:
            export.unconfirmed_from = min(export.unconfirmed_from, grant.chunk.start_token)

    def vouch(self, lease_id: str) -> None:
        if export := self._by_lease.get(lease_id):
            export.unconfirmed_from = math.inf

    def revoke(self, lease_id: str) -> None:
        self._revoked.append(lease_id)
        if export := self._by_lease.pop(lease_id, None):
            export.revoked = True

    def close_step(self) -> Step | None:
        """Make later grants open a new step. On a GPU, this one's layers may yet have to run."""
        step, self.step = self.step, None
        return step

    def computed(self, now: float, step: Step, layers: Iterable[int]) -> bool:
        """Publish these layers of a step, and say whether any was new."""
        new = [layer for layer in layers if layer not in step.computed]
        step.computed.update(dict.fromkeys(new, now))
        step.finished = len(step.computed) == len(self._cache)
        self.layers_computed += len(new)
        return bool(new)

    def open(self, read: Read) -> Reading | None:
        """Permit a read, raise ReadError, or return None if its grant has yet to arrive."""
        if read.incarnation != self._incarnation:
            raise _refusal("the engine has restarted since the announcement")
        if not read.read_token:
            raise _refusal("the read has no token")
        export = self._by_lease.get(read.lease_id)
        if export is None:
            if read.lease_id in self._revoked:
                raise _refusal("the lease has ended")
            return None
        if not hmac.compare_digest(read.read_token.encode(), export.read_token.encode()):
            raise _refusal("the read token is not this lease's")
        granted = export.chunk_reaching(read.chunk.end_token)
        if granted is None:
            return None
        if not _is_tail(read.chunk, granted.chunk):
            raise _refusal("the lease does not cover those blocks")
        selection = Selection.of(read) if read.slices else self._cache.whole(read.chunk.blocks)
        try:
            self._cache.check(selection)
        except ValueError as error:
            raise _refusal(f"the lease does not cover that read: {error}") from error
        return Reading(selection, read.chunk.end_token, read.after_tokens, export, granted.step)


def _is_tail(asked: Chunk, granted: Chunk) -> bool:
    """Whether `asked` is the `granted` chunk, less some leading tokens and blocks."""
    return (
        granted.start_token <= asked.start_token < asked.end_token == granted.end_token
        and len({run.group for run in asked.blocks}) == len(asked.blocks)
        and all(_is_suffix(run, run_of(granted.blocks, run.group)) for run in asked.blocks)
    )


def _is_suffix(asked: BlockRun, granted: BlockRun) -> bool:
    """Whether `asked` is a suffix of the `granted` run."""
    skipped = asked.first_index - granted.first_index
    return skipped >= 0 and asked.block_ids[:] == granted.block_ids[skipped:]


def _refusal(detail: str) -> ReadError:
    return ReadError(FAILURE_REASON_LEASE_LAPSED, detail)
