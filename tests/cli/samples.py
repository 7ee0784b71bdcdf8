"""Admin messages as a control plane would send them."""

from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1 import types_pb2 as types


def instance(id="decode-0", **fields):
    defaults = {"role": types.ROLE_DECODE, "state": types.INSTANCE_STATE_READY, "model": "m"}
    return pb.Instance(id=id, **defaults | fields)


def topology(block_size):
    page = {"retention": types.RETENTION_FULL, "packing": types.PACKING_TOKEN, "heads": 1}
    page |= {"block_size": block_size, "kernel_block_size": block_size, "rows": block_size}
    return types.Topology(
        block_size=block_size, tp_size=1, stage_layers=[2], formats=[page], layers=[0, 0]
    )


def chunk(start_token, end_token, compute, pull):
    """`compute` and `pull` are each a start and an end, in milliseconds."""
    return types.ChunkTimeline(
        start_token=start_token,
        end_token=end_token,
        compute_start_ms=compute[0],
        layer_computed_ms=[sum(compute) / 2, compute[1]],
        pull_start_ms=pull[0],
        layer_pulled_ms=[sum(pull) / 2, pull[1]],
    )


def transfer(id="t-1", **fields):
    """A transfer that lost its first prefill instance, and completed with the second."""
    lost = types.Failure(reason=types.FAILURE_REASON_PREFILL_LOST, detail="prefill-0 fell silent")
    chunks = [
        chunk(0, 512, (1000, 2000), (1100, 2200)),
        chunk(512, 1000, (2000, 3000), (2200, 4000)),
    ]
    defaults = {
        "state": types.TRANSFER_STATE_COMPLETED,
        "prefill": "prefill-1",
        "decode": "decode-0",
        "prompt_tokens": 1000,
        "tokens_pulled": 1000,
        "bytes_pulled": 5_000_000_000,
        "queued_ms": 250,
        "duration_ms": 4000,
        "exposed_ms": 1000,
        "attempts": [
            pb.Attempt(number=1, prefill="prefill-0", decode="decode-0", failure=lost),
            pb.Attempt(
                number=2,
                prefill="prefill-1",
                decode="decode-0",
                choice="least loaded",
                start_ms=1000,
                chunks=chunks,
            ),
        ],
    }
    return pb.Transfer(id=id, **defaults | fields)
