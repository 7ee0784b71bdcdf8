"""What the connector's scheduler and workers tell each other. vLLM carries instructions with each
step, and results with its output."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.v1.connector_pb2 import ChunkArrived, PullFailed, PullOrder
from kvrelay.v1.types_pb2 import BlockRun, Chunk


@dataclass(frozen=True, slots=True)
class Grant:
    """This step computes `chunk`. Let the token's holder read each layer once it is done."""

    lease_id: str
    read_token: str
    chunk: Chunk
    is_confirmed: bool = True
    """False if the step computes from KV that has no receipt yet. The chunk may then be read, but
    gets no receipt of its own until a `Vouch`."""


@dataclass(frozen=True, slots=True)
class Vouch:
    """All that this lease's chunks were computed from now has a receipt, on every rank."""

    lease_id: str


@dataclass(frozen=True, slots=True)
class Revoke:
    """From the next step on, this lease's blocks may be overwritten."""

    lease_id: str


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A recurrent model's state after the first `tokens` of a prompt, which end a block."""

    tokens: int
    blocks: Sequence[BlockRun]
    """One block for each recurrent group."""


@dataclass(frozen=True, slots=True)
class Begin:
    """Start a pull: a request waits for the part of `blocks` that lies past its cached prefix."""

    transfer_id: str
    request_id: str
    blocks: Sequence[BlockRun]
    """For each KV cache group, the blocks that it needs filled."""
    cached_tokens: int
    end_token: int
    """Where the transfer ends. The pull is complete once all tokens before this have arrived."""
    checkpoint: Checkpoint | None = None
    """Where to put the checkpoint, if the source sends one."""
    patience: float = 0.0
    """If not 0, the load is synchronous: this very step computes from the blocks, and waits for
    their layers for at most so many seconds in all."""


@dataclass(frozen=True, slots=True)
class Order:
    """Pull these chunks, from a source that may be silent for `silence_timeout` seconds."""

    order: PullOrder
    silence_timeout: float


@dataclass(frozen=True, slots=True)
class Stop:
    """Settle this pull with what has arrived."""

    transfer_id: str


@dataclass(frozen=True, slots=True)
class Copy:
    """Before this step's forward pass, copy blocks that a transfer has filled to other blocks."""

    transfer_id: str
    request_id: str | None
    """The request that waits for the copy, or None if the copy only saves recurrent states."""
    originals: Sequence[BlockRun]
    copies: Sequence[BlockRun]
    """The same groups and positions as in `originals`, with other block ids."""


@dataclass(frozen=True, slots=True)
class Progress:
    """A pull is alive: bytes have arrived, or its source has computed a layer."""

    transfer_id: str


@dataclass(frozen=True, slots=True)
class Settled:
    """One rank has the prompt up to `arrived_tokens`, and will never write to its blocks again."""

    transfer_id: str
    request_id: str
    arrived_tokens: int
    missing_block_ids: list[int]
    has_checkpoint: bool = False
    """Whether everything up to the transfer's end arrived, and the checkpoint with it."""
    is_synchronous: bool = False
    """If so, vLLM does not wait for the load, and must not be told of its end."""


@dataclass(frozen=True, slots=True)
class Copied:
    """One rank has made a request's copy. If it has failed to, the copy's blocks are missing."""

    request_id: str
    missing_block_ids: list[int]


Instruction = Grant | Vouch | Revoke | Begin | Order | Stop | Copy
"""From the connector's scheduler to every worker."""

Result = Progress | ChunkArrived | PullFailed | Settled
"""From one worker to the connector's scheduler, which merges the ranks' results into reports."""
