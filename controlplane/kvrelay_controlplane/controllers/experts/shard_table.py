"""One expert pool: the FFN workers and attention engines that share a fingerprint."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kvrelay.v1 import experts_pb2 as experts
from kvrelay.v1 import types_pb2 as types

MAX_SHARDS = 1024


@dataclass(eq=False, slots=True)
class Worker:
    """An FFN worker, which holds at most one shard of the pool's experts."""

    id: str
    status: experts.FfnStatus
    state: types.InstanceState.ValueType
    shard: int | None = None
    """The index of the shard that it has been assigned, which its status may not show yet."""
    last_sent: experts.FfnAssignment | None = None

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

    def to_replica(self) -> experts.ExpertReplica:
        return experts.ExpertReplica(
            id=self.id, address=self.status.address, shard=self.status.shard
        )


@dataclass(eq=False, slots=True)
class Caller:
    """An instance whose attention engine calls the pool's workers."""

    id: str
    need: experts.ExpertNeed
    keeps_old_map: bool
    """True while it is left with the complete map that it had when it joined, rather than sent one
    with a gap. After a change of leader, a gap may only mean that workers have yet to rejoin."""
    last_sent: experts.ExpertMap | None = None


@dataclass(eq=False, slots=True)
class ShardTable:
    """Which worker holds which shard. A shard is one tensor slice of one stage's expert layers."""

    fingerprint: Mapping[str, str]
    workers: dict[str, Worker] = field(default_factory=dict)
    callers: dict[str, Caller] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, int]:
        """The pool's numbers of stages and slices, taken from the workers that hold a shard."""
        return next((w.shape for w in self.workers.values() if w.shard is not None), (0, 0))

    def misfit(self, worker: Worker) -> str:
        """Why the worker cannot hold a shard of this pool, or "" if it can."""
        stages, slices = worker.shape
        if not 1 <= worker.shards <= MAX_SHARDS:
            return f"a pool has 1 to {MAX_SHARDS} shards, not PP {stages} x TP {slices}"
        if self.shape not in ((0, 0), worker.shape):
            ours = "PP {} x TP {}".format(*self.shape)
            return f"the pool is cut into {ours}, and this worker into PP {stages} x TP {slices}"
        return ""

    def holders(self) -> list[list[Worker]]:
        """For each shard, the workers that are assigned it and are not leaving."""
        stages, slices = self.shape
        holders: list[list[Worker]] = [[] for _ in range(stages * slices)]
        for worker in self.workers.values():
            if worker.shard is not None and worker.is_staying:
                holders[worker.shard].append(worker)
        return holders

    def place(self, worker: Worker) -> None:
        """Let a worker keep the shard that it came with, or give it the least replicated one."""
        if worker.status.HasField("shard") and worker.status.shard.index < worker.shards:
            worker.shard = worker.status.shard.index
        elif worker.is_staying:
            counts = [len(holders) for holders in self.holders()] or [0]
            worker.shard = counts.index(min(counts))

    def prefer_what_is_loaded(self) -> None:
        """Give the pool the shape of a serving worker, if no assigned worker has loaded.

        After a control plane's restart, the first worker to rejoin may be one that had been refused
        for its shape. It must not displace those that are serving.
        """
        if any(worker.has_loaded for worker in self.workers.values()):
            return
        for serving in (worker for worker in self.workers.values() if worker.status.loaded):
            if serving.shape != self.shape and 1 <= serving.shards <= MAX_SHARDS:
                for worker in self.workers.values():
                    worker.shard = None
                self.place(serving)
                return

    def next_move(self) -> tuple[Worker, int] | None:
        """A worker whose shard has another replica, and a shard without any to move it to."""
        holders = self.holders()
        most_replicas = max(holders, key=len, default=[])
        if len(most_replicas) < 2 or [] not in holders:
            return None
        return min(reversed(most_replicas), key=lambda worker: worker.is_ready), holders.index([])

    def ready(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.is_ready]

    def draining_but_needed(self) -> list[Worker]:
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

    def difference(self, others: Iterable[Worker]) -> str:
        """Name a fingerprint field in which the most similar worker of another pool differs."""
        ours = self.fingerprint

        def fields(worker: Worker) -> list[str]:
            theirs = worker.status.fingerprint
            return sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))

        if not (nearest := min(others, key=lambda worker: len(fields(worker)), default=None)):
            return ""
        name = fields(nearest)[0]
        there, here = nearest.status.fingerprint.get(name), ours.get(name)
        return f"{nearest.id} serves other experts: {name} is {there} there and {here} here"

    def to_proto(self) -> experts.ExpertPool:
        gaps = (caller.last_sent.gap for caller in self.callers.values() if caller.last_sent)
        return experts.ExpertPool(
            model=next((worker.status.model for worker in self.workers.values()), ""),
            fingerprint=self.fingerprint,
            shards=[self._describe(*shard) for shard in enumerate(self.holders())],
            attention=sorted(self.callers),
            gap=next(filter(None, gaps), ""),
        )

    def _describe(self, index: int, holders: Sequence[Worker]) -> experts.ExpertPoolShard:
        slices = self.shape[1]
        bare = experts.ExpertShard(index=index, slice=index % slices, slices=slices)
        said = (w.status.shard for w in holders if w.status.HasField("shard"))
        return experts.ExpertPoolShard(
            shard=next((shard for shard in said if shard.index == index), bare),
            ready=sorted(worker.id for worker in holders if worker.is_ready),
            loading=sorted(worker.id for worker in holders if not worker.is_ready),
        )
