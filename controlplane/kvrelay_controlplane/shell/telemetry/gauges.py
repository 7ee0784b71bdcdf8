"""The metrics that are read from the cluster at each scrape, so a series ends with its subject."""

import collections
import itertools
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrelay.v1 import types_pb2 as types
from kvrelay_controlplane.shell.election import LeaderStatus
from kvrelay_controlplane.view import View
from kvrelay_core.names import words

_PER_INSTANCE = {
    "pinned_blocks": "Blocks that leases pin.",
    "free_blocks": "Blocks that nothing holds.",
    "active_requests": "Requests being prefilled or answered.",
}


def per_instance_text(view: View) -> str:
    """These three gauges as lines that are valid in either exposition format.

    The library would take 30 ms over a thousand instances, while no request could be paired.
    """
    instances = list(view.gauges())
    # An id is printable, so it has no line break to escape.
    ids = [gauges.id.replace("\\", "\\\\").replace('"', '\\"') for gauges in instances]
    lines = []
    for field, meaning in _PER_INSTANCE.items():
        name = f"kvrelay_{field}"
        lines.append(f"# HELP {name} {meaning}\n# TYPE {name} gauge\n")
        # Not "instance", which is Prometheus's own label for the target.
        lines += [
            f'{name}{{instance_id="{label}"}} {getattr(gauges, field)}.0\n'
            for label, gauges in zip(ids, instances, strict=True)
        ]
    return "".join(lines)


class LeadershipGauges(Collector):
    def __init__(self, standing: LeaderStatus) -> None:
        self._standing = standing

    def collect(self) -> Iterator[Metric]:
        standing = self._standing
        yield GaugeMetricFamily("kvrelay_leader", "1 on the leader.", standing.leads)
        yield GaugeMetricFamily("kvrelay_term", "The term that it leads in.", standing.term)
        yield GaugeMetricFamily("kvrelay_store_up", "0 without etcd.", not standing.store_problem)


class ClusterGauges(Collector):
    def __init__(self, view: View) -> None:
        self._view = view

    def collect(self) -> Iterator[Metric]:
        view = self._view
        yield GaugeMetricFamily("kvrelay_live_transfers", "Not yet over.", view.live_transfers)
        yield GaugeMetricFamily("kvrelay_queued_requests", "Not admitted.", view.queued_requests)
        yield GaugeMetricFamily("kvrelay_blocked_links", "Out of use.", view.links_down)
        yield GaugeMetricFamily("kvrelay_cached_keys", "In the prefix index.", view.cached_keys)
        yield CounterMetricFamily("kvrelay_resyncs", "Whole caches asked for.", view.resyncs)
        yield CounterMetricFamily("kvrelay_role_changes", "By rebalancing.", view.role_changes)
        yield self._census()
        yield self._recommendations()
        yield self._shards()

    def _census(self) -> Metric:
        family = GaugeMetricFamily("kvrelay_instances", "Members.", labels=["role", "state"])
        counts = collections.Counter((each.role, each.state) for each in self._view.gauges())
        roles, states = words(types.Role.DESCRIPTOR), words(types.InstanceState.DESCRIPTOR)
        for role, state in itertools.product(roles, states):
            family.add_metric([role, state], counts[roles[role], states[state]])
        return family

    def _recommendations(self) -> Metric:
        family = GaugeMetricFamily(
            "kvrelay_recommended_instances", "What recent work calls for.", labels=["model", "role"]
        )
        for recommended in self._view.recommendations():
            family.add_metric([recommended.model, "prefill"], recommended.prefill)
            family.add_metric([recommended.model, "decode"], recommended.decode)
        return family

    def _shards(self) -> Metric:
        # Two versions of a model have a pool each, and the weaker one is the one to know of.
        fewest: dict[tuple[str, int], int] = {}
        for pool in self._view.expert_pools():
            # With no worker, a pool lists no shard, yet it lacks at least its first.
            replicas = [len(shard.ready) for shard in pool.shards] or [0]
            for index, count in enumerate(replicas):
                fewest[pool.model, index] = min(count, fewest.get((pool.model, index), count))
        family = GaugeMetricFamily(
            "kvrelay_expert_shard_replicas", "Ready FFN workers.", labels=["model", "shard"]
        )
        for (model, index), count in fewest.items():
            family.add_metric([model, str(index)], count)
        return family
