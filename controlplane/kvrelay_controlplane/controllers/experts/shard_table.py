"""One pool: the workers and attention engines that share a fingerprint."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.experts_pb2 import (
    ExpertMap,
    ExpertNeed,
    ExpertPool,
    ExpertPoolShard,
    ExpertReplica,
    ExpertShard,
    FfnAssignment,
    FfnStatus,
)

MAX_SHARDS = 1024


@dataclass(eq=False, slots=True)
class Worker:
    id: str
    status: FfnStatus
    state: types.InstanceState.ValueType
    shard: int | None = None
    """What it has been assigned, which its status may not show yet."""
    told: FfnAssignment | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.status.stages, self.status.slices

    @property
    def shards(self) -> int:
        return self.status.stages * self.status.slices

    @property
    def is_staying(self) -> bool:
        """Whether the pool can count on it, now or once it has loaded."""
        return self.state in (types.INSTANCE_STATE_STARTING, types.INSTANCE_STATE_READY)

    @property
    def has_loaded(self) -> bool:
        return self.status.loaded and self.status.shard.index == self.shard

    @property
    def is_ready(self) -> bool:
        return self.has_loaded and self.state == types.INSTANCE_STATE_READY

    def to_replica(self) -> ExpertReplica:
        return ExpertReplica(id=self.id, address=self.status.address, shard=self.status.shard)


@dataclass(eq=False, slots=True)
class Follower:
    """An instance whose engine calls the pool."""

    id: str
    need: ExpertNeed
    trusted: bool
    """Whether it keeps a map from before it joined, rather than get one with a gap."""
    told: ExpertMap | None = None


@dataclass(eq=False, slots=True)
class ShardTable:
    fingerprint: Mapping[str, str]
    workers: dict[str, Worker] = field(default_factory=dict)
    followers: dict[str, Follower] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, int]:
        """Its stages and slices: those of the workers that hold its shards."""
        return next((w.shape for w in self.workers.values() if w.shard is not None), (0, 0))

    def misfit(self, worker: Worker) -> str:
        stages, slices = worker.shape
        if not 1 <= worker.shards <= MAX_SHARDS:
            return f"a pool has 1 to {MAX_SHARDS} shards, not PP {stages} x TP {slices}"
        if self.shape not in ((0, 0), worker.shape):
            ours = "PP {} x TP {}".format(*self.shape)
            return f"the pool is cut into {ours}, and this worker into PP {stages} x TP {slices}"
        return ""

    def holders(self) -> list[list[Worker]]:
        """By shard, the workers that it can count on."""
        stages, slices = self.shape
        holders: list[list[Worker]] = [[] for _ in range(stages * slices)]
        for worker in self.workers.values():
            if worker.shard is not None and worker.is_staying:
                holders[worker.shard].append(worker)
        return holders

    def place(self, worker: Worker) -> None:
        """Leave it the shard that it came with, or give it the one with the fewest replicas."""
        if worker.status.HasField("shard") and worker.status.shard.index < worker.shards:
            worker.shard = worker.status.shard.index
        elif worker.is_staying:
            counts = [len(holders) for holders in self.holders()] or [0]
            worker.shard = counts.index(min(counts))

    def prefer_what_is_loaded(self) -> None:
        """After a control plane's restart, a worker that had been refused may be the first to
        rejoin. Its shape gives way to that of workers which are serving."""
        if any(worker.has_loaded for worker in self.workers.values()):
            return
        for rival in self.workers.values():
            if (
                rival.status.loaded
                and rival.shape != self.shape
                and 1 <= rival.shards <= MAX_SHARDS
            ):
                for worker in self.workers.values():
                    worker.shard = None
                self.place(rival)
                return

    def next_move(self) -> tuple[Worker, int] | None:
        """A worker that its shard can spare, and a shard that has none."""
        holders = self.holders()
        richest = max(holders, key=len, default=[])
        if len(richest) < 2 or [] not in holders:
            return None
        return min(reversed(richest), key=lambda worker: worker.is_ready), holders.index([])

    def ready(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.is_ready]

    def last_resorts(self) -> list[Worker]:
        """Draining workers with no ready replica. Running requests cannot finish without them."""
        served = {worker.shard for worker in self.ready()}
        return [
            worker
            for worker in self.workers.values()
            if worker.state == types.INSTANCE_STATE_DRAINING
            and worker.has_loaded
            and worker.shard not in served
        ]

    def covered(self) -> set[str]:
        """The layers of which every slice has a ready worker."""
        slices: dict[str, set[int]] = {}
        for worker in self.ready():
            for layer in worker.status.shard.layers:
                slices.setdefault(layer, set()).add(worker.status.shard.slice)
        wanted = set(range(self.shape[1]))
        return {layer for layer, held in slices.items() if held >= wanted}

    def to_proto(self) -> ExpertPool:
        gaps = (follower.told.gap for follower in self.followers.values() if follower.told)
        return ExpertPool(
            model=next((worker.status.model for worker in self.workers.values()), ""),
            fingerprint=self.fingerprint,
            shards=[self._describe(*shard) for shard in enumerate(self.holders())],
            attention=sorted(self.followers),
            gap=next(filter(None, gaps), ""),
        )

    def _describe(self, index: int, holders: Sequence[Worker]) -> ExpertPoolShard:
        slices = self.shape[1]
        bare = ExpertShard(index=index, slice=index % slices, slices=slices)
        said = (w.status.shard for w in holders if w.status.HasField("shard"))
        return ExpertPoolShard(
            shard=next((shard for shard in said if shard.index == index), bare),
            ready=sorted(worker.id for worker in holders if worker.is_ready),
            loading=sorted(worker.id for worker in holders if not worker.is_ready),
        )


def difference(ours: Mapping[str, str], strangers: Iterable[Worker]) -> str:
    """Why the most similar of the other pools' workers will not do."""

    def fields(worker: Worker) -> list[str]:
        theirs = worker.status.fingerprint
        return sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))

    nearest = min(strangers, key=lambda worker: len(fields(worker)), default=None)
    if nearest is None:
        return ""
    name = fields(nearest)[0]
    theirs = nearest.status.fingerprint.get(name)
    return f"{nearest.id} serves other experts: {name} is {theirs} there and {ours.get(name)} here"
