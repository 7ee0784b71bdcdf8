"""What a prefill worker lets others read, and when."""

from collections import deque
from dataclasses import dataclass, field

from kvrelay.v1.kv_pb2 import Read, Receipt
from kvrelay.v1.types_pb2 import FAILURE_REASON_LEASE_LAPSED, Chunk
from kvrelay_connector.chunks import tail_of
from kvrelay_connector.errors import ReadError
from kvrelay_connector.messages import Grant
from kvrelay_core.credentials import Token

_REMEMBERED_REVOCATIONS = 1024


@dataclass(slots=True)
class _Step:
    """One forward pass. A prefix hit may be a block that another request fills in the same pass,
    so even a cached chunk is readable only as its step advances."""

    started: float
    computed: dict[int, float] = field(default_factory=dict)
    finished: bool = False


@dataclass(frozen=True, slots=True)
class _Offer:
    chunk: Chunk
    step: _Step


@dataclass(slots=True)
class _Export:
    token: Token
    offers: list[_Offer] = field(default_factory=list)
    revoked: bool = False

    def offer_reaching(self, token: int) -> _Offer | None:
        return next((offer for offer in self.offers if offer.chunk.end_token >= token), None)


@dataclass(frozen=True, slots=True)
class Reading:
    """One permitted read of one chunk."""

    block_ids: list[int]
    _after_tokens: int
    _export: _Export
    _step: _Step

    def is_ready(self, layer: int) -> bool:
        self._check_lease()
        if self._after_tokens:
            gate = self._export.offer_reaching(self._after_tokens)
            if gate is None or not gate.step.finished:
                return False
        return layer in self._step.computed

    def confirm(self, now: float) -> Receipt:
        """Vouch for the read, once its last byte is in the reader's memory."""
        self._check_lease()
        return Receipt(
            compute_start_ago_ms=(now - self._step.started) * 1000,
            layer_computed_ago_ms=[
                (now - t) * 1000 for _, t in sorted(self._step.computed.items())
            ],
        )

    def _check_lease(self) -> None:
        if self._export.revoked:
            raise _refusal("the lease ended during the read")


class Exports:
    def __init__(self, incarnation: str, layers: int, block_size: int) -> None:
        self._incarnation = incarnation
        self._layers = layers
        self._block_size = block_size
        self._by_lease: dict[str, _Export] = {}
        # Only to refuse at once, and not after waiting for a grant that will never come.
        self._revoked: deque[str] = deque(maxlen=_REMEMBERED_REVOCATIONS)
        self._step: _Step | None = None
        self.layers_computed = 0

    def grant(self, now: float, grant: Grant) -> None:
        self._step = self._step or _Step(now)
        export = self._by_lease.setdefault(grant.lease_id, _Export(Token(grant.read_token)))
        export.offers.append(_Offer(grant.chunk, self._step))

    def revoke(self, lease_id: str) -> None:
        self._revoked.append(lease_id)
        if export := self._by_lease.pop(lease_id, None):
            export.revoked = True

    def layer_computed(self, now: float, layer: int) -> None:
        self.layers_computed += 1
        if step := self._step:
            step.computed.setdefault(layer, now)
            step.finished = len(step.computed) == self._layers

    def finish_step(self, now: float) -> bool:
        """Publish the layers whose hooks never fired, and say whether there were any."""
        left = set(range(self._layers)) - self._step.computed.keys() if self._step else set()
        for layer in left:
            self.layer_computed(now, layer)
        self._step = None
        return bool(left)

    def open(self, read: Read) -> Reading | None:
        """Permit a read, or return None if it has overtaken its grant."""
        if read.incarnation != self._incarnation:
            raise _refusal("the engine has restarted since the announcement")
        if not read.read_token:
            raise _refusal("the read has no token")
        export = self._by_lease.get(read.lease_id)
        if export is None:
            if read.lease_id in self._revoked:
                raise _refusal("the lease has ended")
            return None
        if not (export.token and export.token.admits(read.read_token)):
            raise _refusal("the read token is not this lease's")
        offer = export.offer_reaching(read.chunk.end_token)
        if offer is None:
            return None
        if read.chunk != tail_of(offer.chunk, read.chunk.start_token, self._block_size):
            raise _refusal("the lease does not cover those blocks")
        return Reading(list(read.chunk.blocks[0].block_ids), read.after_tokens, export, offer.step)


def _refusal(detail: str) -> ReadError:
    return ReadError(FAILURE_REASON_LEASE_LAPSED, detail)
