"""Short ways to say what sidecars and connectors say."""

from itertools import accumulate

from kvrelay.v1 import PROTOCOL_VERSION
from kvrelay.v1 import cluster_pb2 as cluster
from kvrelay.v1 import connector_pb2 as connector
from kvrelay.v1 import types_pb2 as types
from kvrelay_core.names import words

BLOCK = 128
TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
PARENT_SPAN_ID = "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE_ID}-{PARENT_SPAN_ID}-01"
ROLE_BY_INITIAL = {"p": types.ROLE_PREFILL, "d": types.ROLE_DECODE, "b": types.ROLE_BOTH}


def topology(tp_size=1, heads=2):
    page = types.PageFormat(retention="RETENTION_FULL", packing="PACKING_TOKEN", heads=heads)
    return types.Topology(tp_size=tp_size, stage_layers=[1], formats=[page], layers=[0])


def status(
    name, state="ready", *, life=1, blocks=100, models=("m",), dtype="f32", over=("tcp",), **more
):
    result = cluster.InstanceStatus(state=words(types.InstanceState.DESCRIPTOR)[state])
    if state != "starting":
        engine = types.Engine(
            incarnation=f"{name}-engine-{life}",
            fingerprint={"dtype": dtype},
            ranks=[types.Rank(address=f"{name}:9000")],
            block_size=BLOCK,
            total_blocks=blocks,
            transports=over,
        )
        engine.MergeFrom(types.Engine(**{"topology": topology()} | more))
        result.engine.CopyFrom(engine)
        result.models.extend(cluster.Model(name=model) for model in models)
    return result


def register(name, state="ready", *, sidecar=1, requests=(), reports=(), **engine):
    """The name's initial gives the role. A "g" is a gateway whose own engine is still starting."""
    own = {
        field: engine.pop(field) for field in ("term", "last_role", "kept_open") if field in engine
    }
    return cluster.Register(
        protocol_version=PROTOCOL_VERSION,
        instance_id=name,
        sidecar_incarnation=f"{name}-sidecar-{sidecar}",
        role=ROLE_BY_INITIAL.get(name[0], types.ROLE_DECODE),
        url=f"http://{name}:8000",
        peer_url=f"http://{name}:8001",
        status=status(name, "starting" if name[0] == "g" else state, **engine),
        requests=requests,
        reports=[envelope(report).report for report in reports],
        **own,
    )


def failure(reason, detail=""):
    return types.Failure(reason=words(types.FailureReason.DESCRIPTOR)[reason], detail=detail)


def ask(request_id, tokens=1000, **fields):
    fields = {"model": "m", "client_request_id": f"client-{request_id}"} | fields
    return cluster.PairRequest(request_id=request_id, prompt_tokens=tokens, **fields)


def prefix(text, tokens=1000):
    """The keys of the first `tokens` of a text, which a number stands for: one for each block."""
    ends = range(BLOCK, tokens + 1, BLOCK)
    return cluster.Prefix(keys=[(text << 32) + end // BLOCK for end in ends], end_tokens=ends)


def cache(sequence, stored=None, evicted=None, complete=False):
    keys = {"stored": stored and stored.keys, "evicted": evicted and evicted.keys}
    return connector.CacheUpdate(sequence=sequence, complete=complete, **keys)


def done(request_id, answered=True):
    return cluster.RequestFinished(request_id=request_id, answered=answered)


def leg_ended(leg, http_status):
    return cluster.PrefillFinished(
        transfer_id=leg.transfer_id, lease_id=leg.lease_id, status=http_status
    )


def announced(leg, start, end, of=1000, step_tokens=None):
    blocks = types.BlockRun(block_ids=range(start // BLOCK, -(-end // BLOCK)))
    return connector.ChunkAnnounced(
        transfer_id=leg.transfer_id,
        lease_id=leg.lease_id,
        prompt_tokens=of,
        prompt_digest=b"digest",
        chunk=types.Chunk(start_token=start, end_token=end, blocks=[blocks]),
        step_tokens=step_tokens or end - start,
    )


def lent(leg, end, of=1000):
    """A lender's one announcement."""
    announcement = announced(leg, 0, end, of)
    announcement.end_token, announcement.step_tokens = end, 0
    return announcement


def lease_ended(leg, reason):
    return connector.LeaseEnded(
        transfer_id=leg.transfer_id, lease_id=leg.lease_id, failure=failure(reason)
    )


def waiting(leg, tokens=1000):
    return connector.LoadWaiting(transfer_id=leg.transfer_id, prompt_tokens=tokens)


def reserved(leg, cached=0):
    return connector.LoadReserved(transfer_id=leg.transfer_id, tokens_cached=cached)


def arrived(leg, start, end, *, attempt=1, at=0, layers=2, compute=10, wire=5, **fields):
    """A chunk whose layers took `compute` ms each from `at`, and `wire` ms each to pull."""
    computed = [at + compute * (layer + 1) for layer in range(layers)]
    pulled = accumulate(computed, lambda free, ready: max(free, ready) + wire, initial=at)
    timeline = types.ChunkTimeline(
        start_token=start,
        end_token=end,
        compute_start_ms=at,
        layer_computed_ms=computed,
        pull_start_ms=computed[0],
        layer_pulled_ms=list(pulled)[1:],
    )
    return connector.ChunkArrived(
        transfer_id=leg.transfer_id,
        attempt=attempt,
        bytes_pulled=(end - start) * 1000,
        timeline=timeline,
        **fields,
    )


def pull_failed(leg, reason="link_failed", attempt=1):
    return connector.PullFailed(
        transfer_id=leg.transfer_id, attempt=attempt, failure=failure(reason)
    )


def loaded(leg, pulled=1000, *, recomputed=0, cached=0, because=None, of=0):
    return connector.LoadFinished(
        transfer_id=leg.transfer_id,
        prompt_tokens=of or cached + pulled + recomputed,
        tokens_cached=cached,
        tokens_pulled=pulled,
        tokens_recomputed=recomputed,
        failure=because and failure(because),
    )


def envelope(message):
    """The JoinRequest that carries `message`."""
    if isinstance(message, cluster.JoinRequest):
        return message
    for wrapper in (connector.Report, cluster.JoinRequest):
        for field in wrapper.DESCRIPTOR.fields:
            if field.message_type is message.DESCRIPTOR:
                return envelope(wrapper(**{field.name: message}))
    raise TypeError(type(message))
