"""Call every method of `kvrelay.client.Client` on a running cluster, and print the methods used.

The arguments are the control plane's address, a finished transfer and a live one.
"""

import json
import os
import sys

import grpc

import kvrelay.client
from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import types_pb2 as types

address, finished, live = sys.argv[1:]
used = set()


class Recorded:
    def __init__(self, client):
        self._client = client

    def __getattr__(self, name):
        used.add(name)
        return getattr(self._client, name)


def code_of(call, *arguments):
    try:
        call(*arguments)
    except grpc.RpcError as error:
        return error.code()


client = Recorded(kvrelay.client.connect(address, token=os.environ["KVRELAY_ADMIN_TOKEN"]))

status = client.status()
assert (status.leader, status.ready_instances, status.live_transfers) == (address, 4, 1), status
prefills = client.instances(admin.InstanceFilter(role=types.ROLE_PREFILL))
assert [instance.id for instance in prefills] == ["prefill-new", "prefill-old"]
assert client.instance("decode-new").engine.block_size == 16
assert code_of(client.instance, "absent") is grpc.StatusCode.NOT_FOUND

transfer = client.transfer(finished)
assert transfer.tokens_pulled == transfer.prompt_tokens > 0, transfer
assert transfer.attempts[0].chunks, transfer
assert [each.id for each in client.transfers(admin.TransferFilter(live=True))] == [live]
changes = client.watch_transfers(timeout=30)
assert next(changes).transfer.id == live
assert client.cancel(live).state == types.TRANSFER_STATE_CANCELLED
assert any(change.transfer.state == types.TRANSFER_STATE_CANCELLED for change in changes)
assert code_of(client.cancel, finished) is grpc.StatusCode.FAILED_PRECONDITION

changes = client.watch_instances(admin.InstanceFilter(id="decode-new"), timeout=30)
assert next(changes).instance.state == types.INSTANCE_STATE_READY
draining = (types.INSTANCE_STATE_DRAINING, types.INSTANCE_STATE_DRAINED)
assert client.drain("decode-new").state in draining
assert next(changes).instance.state in draining
assert client.evict("decode-new").state == types.INSTANCE_STATE_EVICTED
assert client.resume("decode-new").state == types.INSTANCE_STATE_READY
assert client.set_role("decode-new", types.ROLE_BOTH).role == types.ROLE_BOTH
assert client.clear_role("decode-new").role == types.ROLE_DECODE

assert client.update_policy(admin.Policy(max_queued=77), "max_queued").max_queued == 77
assert client.policy().max_queued == 77
assert (
    code_of(client.update_policy, admin.Policy(), "max_attempts")
    is grpc.StatusCode.INVALID_ARGUMENT
)
client.close()

public = {name for name in vars(kvrelay.client.Client) if not name.startswith("_")}
print(json.dumps({"used": sorted(used), "public": sorted(public)}))
