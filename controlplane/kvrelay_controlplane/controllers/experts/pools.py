"""Assigns shards to FFN workers, and sends each attention engine a map of whom to call.

Workers and engines are instances, so the registry decides their states and this module follows
them. A map has a *gap* if some expert layer has no ready worker. An engine with such a map gets no
requests, because its sidecar reports it as starting until the gap closes.
"""

from collections.abc import Callable, Iterable, Mapping

from kvrelay.v1.cluster_pb2 import JoinResponse
from kvrelay.v1.experts_pb2 import ExpertMap, ExpertNeed, ExpertPool, FfnAssignment
from kvrelay_controlplane.base.context import MAX_DETAIL, Context
from kvrelay_controlplane.controllers.experts.shard_table import Caller, ShardTable, Worker
from kvrelay_controlplane.fleet.instance import Instance

_Key = frozenset[tuple[str, str]]


class ExpertPools:
    """Every expert pool, by its fingerprint. A pool exists while it has a worker or a caller."""

    def __init__(self, context: Context, is_busy: Callable[[str], bool]) -> None:
        """`is_busy` says whether an instance has requests, running or on their way."""
        self._context = context
        self._is_busy = is_busy
        self._pools: dict[_Key, ShardTable] = {}
        self._pool_of: dict[str, ShardTable] = {}
        self._move_is_planned = False

    def follow(self, instance: Instance, *, joined: bool) -> None:
        """The instance's status or state may have changed, or it has `joined` on a new stream."""
        if instance.status.HasField("ffn"):
            self._follow_worker(Worker(instance.id, instance.status.ffn, instance.state), joined)
        elif instance.status.HasField("expert_need"):
            self._follow_caller(instance.id, instance.status.expert_need, joined)
        else:
            self.forget(instance.id)

    def forget(self, instance_id: str) -> None:
        pool = self._pool_of.pop(instance_id, None)
        if pool is None:
            return
        pool.callers.pop(instance_id, None)
        self._context.deadlines.clear(f"caller {instance_id}")
        was_worker = pool.workers.pop(instance_id, None)
        if not (pool.workers or pool.callers):
            del self._pools[_key(pool.fingerprint)]
        if was_worker:
            self._review()

    def describe(self) -> list[ExpertPool]:
        return [pool.to_proto() for pool in self._pools.values()]

    def _follow_worker(self, worker: Worker, joined: bool) -> None:
        pool = self._join_pool(worker.id, worker.status.fingerprint)
        known = pool.workers.get(worker.id)
        if known and not joined and known.shape == worker.shape:
            worker.shard, worker.last_sent = known.shard, known.last_sent
        pool.workers[worker.id] = worker
        self._review()

    def _follow_caller(self, instance_id: str, need: ExpertNeed, joined: bool) -> None:
        pool = self._join_pool(instance_id, need.fingerprint)
        if joined or instance_id not in pool.callers:
            caller = Caller(instance_id, need, keeps_old_map=joined and need.covered)
            pool.callers[instance_id] = caller

            def replace_old_map() -> None:
                caller.keeps_old_map = False
                self._send_maps(pool, [caller])

            self._later(f"caller {instance_id}", self._rejoin_timeout, replace_old_map)
        pool.callers[instance_id].need = need
        self._send_maps(pool, [pool.callers[instance_id]])

    def _join_pool(self, instance_id: str, fingerprint: Mapping[str, str]) -> ShardTable:
        key = _key(fingerprint)
        if self._pool_of.get(instance_id) is not self._pools.get(key):
            self.forget(instance_id)
        self._pool_of[instance_id] = self._pools.setdefault(key, ShardTable(dict(fingerprint)))
        return self._pool_of[instance_id]

    def _review(self) -> None:
        """Review all pools, since the gap of a pool without workers names the others' workers."""
        for pool in self._pools.values():
            pool.prefer_what_is_loaded()
            for worker in pool.workers.values():
                self._assign(pool, worker)
            self._send_maps(pool, pool.callers.values())
            if pool.draining_but_needed():
                # Poll, since no event marks the end of the last request that needs these workers.
                self._later("pools", self._context.policy.timings.heartbeat_interval, self._review)
        if not any(pool.next_move() for pool in self._pools.values()):
            self._move_is_planned = False
            self._context.deadlines.clear("spare workers")
        elif not self._move_is_planned:
            self._move_is_planned = True
            self._later("spare workers", self._rejoin_timeout, self._move_spares)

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
        if assignment != worker.last_sent:
            worker.last_sent = assignment
            self._context.send(worker.id, JoinResponse(ffn_assignment=assignment))

    def _send_maps(self, pool: ShardTable, callers: Iterable[Caller]) -> None:
        workers, covered = pool.ready(), pool.covered()
        if (draining := pool.draining_but_needed()) and any(map(self._is_busy, pool.callers)):
            workers += draining
        replicas = [worker.to_replica() for worker in workers]
        for caller in callers:
            missing = [layer for layer in caller.need.layers if layer not in covered]
            if missing and caller.keeps_old_map:
                continue
            caller.keeps_old_map = False
            gap = self._describe_gap(pool, missing, len(caller.need.layers)) if missing else ""
            latest = ExpertMap(replicas=replicas, gap=gap)
            if latest != caller.last_sent:
                caller.last_sent = latest
                self._context.send(caller.id, JoinResponse(expert_map=latest))

    def _describe_gap(self, pool: ShardTable, missing: list[str], total: int) -> str:
        gap = f"no FFN worker is ready for {len(missing)} of its {total} expert layers"
        gap += f", starting with {missing[0]}"
        everyone = (worker for other in self._pools.values() for worker in other.workers.values())
        if not pool.workers and (why := pool.difference(everyone)):
            gap += f" ({why})"
        return gap[:MAX_DETAIL]

    @property
    def _rejoin_timeout(self) -> float:
        """The seconds in which every live worker rejoins a control plane that has just started."""
        return self._context.policy.silence_timeout

    def _later(self, name: str, seconds: float, then: Callable[[], None]) -> None:
        self._context.deadlines.set(name, self._context.now + seconds, then)


def _key(fingerprint: Mapping[str, str]) -> _Key:
    return frozenset(fingerprint.items())
