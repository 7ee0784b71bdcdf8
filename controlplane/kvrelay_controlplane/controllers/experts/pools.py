"""Keeps every pool's shards assigned, and its attention engines told whom to call.

Workers and engines are instances, so the registry decides their states. This only follows those.
A map with a gap holds its engine back: the sidecar reports it as starting until the gap closes.
"""

from collections.abc import Callable, Iterable, Mapping

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import InstanceStatus, JoinResponse
from kvrelay.v1.experts_pb2 import ExpertMap, ExpertNeed, ExpertPool, FfnAssignment, FfnStatus
from kvrelay_controlplane.base.context import MAX_DETAIL, Context
from kvrelay_controlplane.controllers.experts.shard_table import (
    Follower,
    ShardTable,
    Worker,
    difference,
)

_Key = frozenset[tuple[str, str]]


class ExpertPools:
    def __init__(self, context: Context, is_busy: Callable[[str], bool]) -> None:
        """`is_busy` says whether an instance has requests, running or on their way."""
        self._context = context
        self._is_busy = is_busy
        self._pools: dict[_Key, ShardTable] = {}
        self._pool_of: dict[str, ShardTable] = {}
        self._move_is_planned = False

    def observe(
        self,
        instance_id: str,
        status: InstanceStatus,
        state: types.InstanceState.ValueType,
        *,
        joined: bool = False,
    ) -> None:
        """Any instance's status or state may have changed, or it has `joined` on a new stream."""
        if status.HasField("ffn"):
            self._observe_worker(instance_id, status.ffn, state, joined)
        elif status.HasField("expert_need"):
            self._observe_follower(instance_id, status.expert_need, joined)
        else:
            self.forget(instance_id)

    def forget(self, instance_id: str) -> None:
        pool = self._pool_of.pop(instance_id, None)
        if pool is None:
            return
        pool.followers.pop(instance_id, None)
        self._context.deadlines.clear(f"follower {instance_id}")
        was_worker = pool.workers.pop(instance_id, None)
        if not (pool.workers or pool.followers):
            del self._pools[_key(pool.fingerprint)]
        if was_worker:
            self._review()

    def describe(self) -> list[ExpertPool]:
        return [pool.to_proto() for pool in self._pools.values()]

    def _observe_worker(
        self, worker_id: str, status: FfnStatus, state: types.InstanceState.ValueType, joined: bool
    ) -> None:
        pool = self._enrol(worker_id, status.fingerprint)
        news, known = Worker(worker_id, status, state), pool.workers.get(worker_id)
        if known and not joined and known.shape == news.shape:
            news.shard, news.told = known.shard, known.told
        pool.workers[worker_id] = news
        self._review()

    def _observe_follower(self, instance_id: str, need: ExpertNeed, joined: bool) -> None:
        pool = self._enrol(instance_id, need.fingerprint)
        if joined or instance_id not in pool.followers:
            follower = Follower(instance_id, need, trusted=joined and need.covered)
            pool.followers[instance_id] = follower

            def stop_trusting() -> None:
                follower.trusted = False
                self._inform(pool, [follower])

            self._later(f"follower {instance_id}", self._patience, stop_trusting)
        pool.followers[instance_id].need = need
        self._inform(pool, [pool.followers[instance_id]])

    def _enrol(self, instance_id: str, fingerprint: Mapping[str, str]) -> ShardTable:
        key = _key(fingerprint)
        if self._pool_of.get(instance_id) is not self._pools.get(key):
            self.forget(instance_id)
        self._pool_of[instance_id] = self._pools.setdefault(key, ShardTable(dict(fingerprint)))
        return self._pool_of[instance_id]

    def _review(self) -> None:
        """Every pool, since one that has no worker is told how the others' differ."""
        for pool in self._pools.values():
            pool.prefer_what_is_loaded()
            for worker in pool.workers.values():
                self._assign(pool, worker)
            self._inform(pool, pool.followers.values())
            if pool.last_resorts():
                # No event marks the end of the last request that needs them.
                self._later("pools", self._context.policy.timings.heartbeat_interval, self._review)
        if not any(pool.next_move() for pool in self._pools.values()):
            self._move_is_planned = False
            self._context.deadlines.clear("spare workers")
        elif not self._move_is_planned:
            self._move_is_planned = True
            self._later("spare workers", self._patience, self._move_spares)

    def _move_spares(self) -> None:
        for pool in self._pools.values():
            while move := pool.next_move():
                spare, shard = move
                spare.shard = shard
        self._review()

    def _assign(self, pool: ShardTable, worker: Worker) -> None:
        misfit = pool.misfit(worker)
        if worker.shard is None and not misfit:
            pool.place(worker)
        if worker.shard is None:
            assignment = FfnAssignment(refusal=misfit or "a worker that is leaving gets no shard")
        else:
            assignment = FfnAssignment(shard=worker.shard)
        if assignment != worker.told:
            worker.told = assignment
            self._context.send(worker.id, JoinResponse(ffn_assignment=assignment))

    def _inform(self, pool: ShardTable, followers: Iterable[Follower]) -> None:
        workers, covered = pool.ready(), pool.covered()
        if (last_resorts := pool.last_resorts()) and any(map(self._is_busy, pool.followers)):
            workers += last_resorts
        replicas = [worker.to_replica() for worker in workers]
        for follower in followers:
            missing = [layer for layer in follower.need.layers if layer not in covered]
            if missing and follower.trusted:
                continue
            follower.trusted = False
            gap = self._explain(pool, missing, len(follower.need.layers)) if missing else ""
            latest = ExpertMap(replicas=replicas, gap=gap)
            if latest != follower.told:
                follower.told = latest
                self._context.send(follower.id, JoinResponse(expert_map=latest))

    def _explain(self, pool: ShardTable, missing: list[str], total: int) -> str:
        gap = f"no FFN worker is ready for {len(missing)} of its {total} expert layers"
        gap += f", starting with {missing[0]}"
        everyone = (worker for other in self._pools.values() for worker in other.workers.values())
        if not pool.workers and (why := difference(pool.fingerprint, everyone)):
            gap += f" ({why})"
        return gap[:MAX_DETAIL]

    @property
    def _patience(self) -> float:
        """Long enough for every live worker to rejoin a control plane that has just started."""
        return self._context.policy.silence_timeout

    def _later(self, name: str, seconds: float, then: Callable[[], None]) -> None:
        self._context.deadlines.set(name, self._context.now + seconds, then)


def _key(fingerprint: Mapping[str, str]) -> _Key:
    return frozenset(fingerprint.items())
