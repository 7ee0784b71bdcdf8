"""`kvrelay status`."""

from collections.abc import Mapping
from datetime import timedelta

from kvrelay_cli import output
from kvrelay_cli.admin import DEFAULT_CONTROL, Control, Json, connected


def status(control: Control = DEFAULT_CONTROL, json: Json = False) -> None:
    """Sum up the cluster."""
    with connected(control) as client:
        cluster = client.status()
    if json:
        output.print_json(cluster)
        return
    output.print_fields(
        {
            "leader": cluster.leader,
            "version": cluster.version,
            "uptime": str(timedelta(seconds=cluster.uptime.seconds)),
            "instances": f"{cluster.ready_instances} of {cluster.instances} ready",
            "queued requests": cluster.queued_requests,
            "live transfers": cluster.live_transfers,
            "finished transfers": _counts(cluster.finished_transfers),
            "local requests": _counts(cluster.local_requests),
        }
    )
    if cluster.blocked_pairs:
        print("\nPairs that are not in use:")
        rows = [(pair.prefill, pair.decode, pair.detail) for pair in cluster.blocked_pairs]
        output.print_table(("PREFILL", "DECODE", "WHY"), rows)


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n:,} {name}" for name, n in sorted(counts.items()) if n) or "0"
