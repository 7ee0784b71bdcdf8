"""Metrics that are read afresh at each scrape, so that a departed instance leaves no series."""

import collections
import itertools
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrelay.v1 import types_pb2 as types
from kvrelay_controlplane.fleet.traffic import Outcome
from kvrelay_controlplane.shell.election import LeaderStatus
from kvrelay_controlplane.view import View
from kvrelay_core.names import words

_PER_INSTANCE = {
    "pinned_blocks": "Blocks that leases pin.",
    "free_blocks": "Blocks that nothing holds.",
    "active_requests": "Requests being prefilled or answered.",
}


def per_instance_text(view: View) -> str:
    """The per-instance gauges, as lines that are valid in either exposition format.

    prometheus_client would take 30 ms for a thousand instances, and pairing would wait that long.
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
    """The gauges that both a leader and a standby export."""

    def __init__(self, leadership: LeaderStatus) -> None:
        self._leadership = leadership

    def collect(self) -> Iterator[Metric]:
        leadership = self._leadership
        yield GaugeMetricFamily("kvrelay_leader", "1 on the leader.", leadership.leads)
        yield GaugeMetricFamily("kvrelay_term", "The term that it leads in.", leadership.term)
        store_up = not leadership.store_problem
        yield GaugeMetricFamily("kvrelay_store_up", "0 if the store is away or full.", store_up)


class ClusterGauges(Collector):
    """The gauges that only a leader exports."""

    def __init__(self, view: View) -> None:
        self._view = view

    def collect(self) -> Iterator[Metric]:
        view = self._view
        yield GaugeMetricFamily("kvrelay_live_transfers", "Not yet over.", view.live_transfers)
        yield GaugeMetricFamily("kvrelay_queued_requests", "Not admitted.", view.queued_requests)
        yield GaugeMetricFamily("kvrelay_blocked_links", "Out of use.", view.links_down)
        yield GaugeMetricFamily("kvrelay_resting_instances", "Failing.", view.resting_instances)
        yield GaugeMetricFamily("kvrelay_cached_keys", "In the prefix index.", view.cached_keys)
        yield CounterMetricFamily("kvrelay_resyncs", "Whole caches asked for.", view.resyncs)
        yield CounterMetricFamily("kvrelay_role_changes", "By rebalancing.", view.role_changes)
        yield self._instances()
        yield self._recommendations()
        yield self._attainments()
        yield self._shards()

    def _instances(self) -> Metric:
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

    def _attainments(self) -> Metric:
        family = CounterMetricFamily(
            "kvrelay_objective_requests", "Judged by objectives.", labels=["model", "outcome"]
        )
        for attainment, outcome in itertools.product(self._view.attainments(), Outcome):
            family.add_metric([attainment.model, outcome.value], getattr(attainment, outcome))
        return family

    def _shards(self) -> Metric:
        # Two versions of a model have a pool each. Report the one with fewer replicas.
        fewest: dict[tuple[str, int], int] = {}
        for pool in self._view.expert_pools():
            # A pool with no worker lists no shards, so report its first shard as missing.
            replicas = [len(shard.ready) for shard in pool.shards] or [0]
            for index, count in enumerate(replicas):
                fewest[pool.model, index] = min(count, fewest.get((pool.model, index), count))
        family = GaugeMetricFamily(
            "kvrelay_expert_shard_replicas", "Ready FFN workers.", labels=["model", "shard"]
        )
        for (model, index), count in fewest.items():
            family.add_metric([model, str(index)], count)
        return family
