"""The FFN workers of a local cluster, and what its sidecars are told about them."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay_core.errors import SetupError
from kvrelay_core.experts_config import Split
from kvrelay_core.parallelism import Parallelism

_SIZES = ("data", "tensor", "pipeline")


@dataclass(frozen=True, slots=True)
class PoolOptions:
    """The settings of the FFN workers. With 0 workers, engines keep their own experts."""

    workers: int = 0
    vllm_args: tuple[str, ...] = ()
    """The cluster's shared arguments, and then the pool's sizes and own arguments."""
    micro_batches: int = 1
    split_by: Split = Split.REQUEST

    @property
    def sidecar_flags(self) -> list[str]:
        flags = [f"--micro-batches={self.micro_batches}", f"--split-by={self.split_by}"]
        return ["--remote-experts", *flags] if self.workers else []


def pool_options(
    workers: int, shared: Sequence[str], own: Sequence[str], micro_batches: int, split_by: Split
) -> PoolOptions:
    """Combine the arguments for every engine (`shared`) with those of --ffn-args (`own`).

    Only `own` sets the pool's parallel sizes. Workers beyond one for each shard become replicas.
    """
    if not workers:
        if own:
            raise SetupError("--ffn-args needs --ffn N")
        return PoolOptions()
    shards = (sizes := Parallelism.of(own)).tp * sizes.pp
    sizes = Parallelism.of([f"--data-parallel-size={max(workers // shards, 1)}", *own])
    if sizes.ranks != workers:
        raise SetupError(
            f"the ffn role has {sizes.ranks} ranks "
            f"(DP {sizes.dp} x TP {sizes.tp} x PP {sizes.pp}), and --ffn says {workers}"
        )
    counts = zip(_SIZES, (sizes.dp, sizes.tp, sizes.pp), strict=True)
    arguments = (*shared, *own, *(f"--{kind}-parallel-size={n}" for kind, n in counts))
    return PoolOptions(workers, arguments, micro_batches, split_by)
