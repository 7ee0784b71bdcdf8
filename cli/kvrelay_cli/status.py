"""`kvrelay status`."""

from collections.abc import Mapping
from datetime import timedelta

from kvrelay.v1.admin_pb2 import Attainment, Recommendation
from kvrelay.v1.experts_pb2 import ExpertPool
from kvrelay_cli import output
from kvrelay_cli.admin import Control, Json, connected
from kvrelay_cli.options import DEFAULT_CONTROL
from kvrelay_core.timing import seconds


def status(control: Control = DEFAULT_CONTROL, json: Json = False) -> None:
    """Sum up the cluster."""
    with connected(control) as client:
        cluster = client.status()
    if json:
        output.print_json(cluster)
        return
    output.print_fields(
        {
            "leader": cluster.leader + (f", in term {cluster.term}" if cluster.term else ""),
            **({"store": cluster.store_problem} if cluster.store_problem else {}),
            "version": cluster.version,
            "uptime": str(timedelta(seconds=cluster.uptime.seconds)),
            "instances": f"{cluster.ready_instances} of {cluster.instances} ready",
            "queued requests": cluster.queued_requests,
            "live transfers": cluster.live_transfers,
            "finished transfers": _counts(cluster.finished_transfers),
            "local requests": _counts(cluster.local_requests),
        }
    )
    if cluster.attainments:
        print("\nObjectives, and the requests that have been judged by them:")
        titles = ("MODEL", "FIRST TOKEN", "TOKEN GAP", "MET", "LATE", "WIDE GAPS", "REFUSED")
        output.print_table(titles, map(_attainment, cluster.attainments))
    if cluster.recommendations:
        print("\nInstances by role, and how many the recent work calls for:")
        headings = ("MODEL", "PREFILL", "WANTED", "DECODE", "WANTED", "BOTH")
        output.print_table(headings, map(_roles, cluster.recommendations))
    if cluster.expert_pools:
        print("\nPools of FFN workers:")
        columns = ("MODEL", "SHARDS READY", "WORKERS", "ENGINES", "GAP")
        output.print_table(columns, map(_pool, cluster.expert_pools))
    if cluster.blocked_pairs:
        print("\nPairs that are not in use:")
        rows = [(pair.prefill, pair.decode, pair.detail) for pair in cluster.blocked_pairs]
        output.print_table(("PREFILL", "DECODE", "WHY"), rows)


def _attainment(a: Attainment) -> tuple[output.Cell, ...]:
    objectives = (seconds(it) for it in (a.first_token_objective, a.token_gap_objective))
    missed = a.late_first_token, a.wide_token_gap, a.refused
    met = f"{a.met:,} ({a.met / judged:.1%})" if (judged := a.met + sum(missed)) else 0
    return a.model, *(f"{it:g} s" if it else "none" for it in objectives), met, *missed


def _roles(r: Recommendation) -> tuple[output.Cell, ...]:
    return r.model, r.ready_prefill, r.prefill, r.ready_decode, r.decode, r.ready_both


def _pool(pool: ExpertPool) -> tuple[output.Cell, ...]:
    ready = sum(bool(shard.ready) for shard in pool.shards)
    workers = sum(len(shard.ready) + len(shard.loading) for shard in pool.shards)
    return pool.model, f"{ready} of {len(pool.shards)}", workers, len(pool.attention), pool.gap


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n:,} {name}" for name, n in sorted(counts.items()) if n) or "0"
