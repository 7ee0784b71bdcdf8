"""The admin API, over real gRPC."""

import json
import shutil

import pytest
from grpc import StatusCode

from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1 import types_pb2 as types
from kvrelay_core.credentials import Token
from kvrelay_core.timing import duration
from tests.controlplane import messages as m
from tests.controlplane.wire import code_of, control_plane, output_of


def update(**fields):
    return pb.UpdatePolicyRequest(policy=pb.Policy(**fields), update_mask={"paths": list(fields)})


async def test_status_sums_up_the_cluster(plane):
    await plane.join("d1", "starting")
    await plane.join("p1", dtype="bf16")
    await plane.transfer("r1")
    await plane.transfer("r2", recomputed=True)
    await plane.sidecars["d0"].say(m.ask("short", 5), m.ask("live"))
    status = await plane.admin.GetStatus(pb.GetStatusRequest())
    assert (status.leader, status.instances, status.ready_instances) == (plane.address, 4, 3)
    assert status.live_transfers == 1
    assert status.finished_transfers == {"completed": 1, "recomputed": 1}
    assert status.local_requests == {"short_prompt": 1}
    assert [(pair.prefill, pair.decode) for pair in status.blocked_pairs] == [("p1", "d0")]


async def test_status_has_recommendations_and_expert_pools(plane):
    await plane.join_expert_pool()
    status = await plane.admin.GetStatus(pb.GetStatusRequest())
    assert [(r.model, r.ready_prefill) for r in status.recommendations] == [("m", 1)]
    assert [list(shard.ready) for shard in status.expert_pools[0].shards] == [["f0"], []]


async def test_a_role_can_be_withdrawn_and_ffn_is_neither_given_nor_taken(plane):
    def set_role(name, **fields):
        return plane.admin.SetInstanceRole(pb.SetInstanceRoleRequest(id=name, **fields))

    await plane.join_expert_pool()
    assert (await set_role("d0", role=types.ROLE_BOTH)).instance.role == types.ROLE_BOTH
    for name, fields, code in [
        ("d0", {"role": types.ROLE_PREFILL, "clear": True}, StatusCode.INVALID_ARGUMENT),
        ("d0", {"role": types.ROLE_FFN}, StatusCode.INVALID_ARGUMENT),
        ("f0", {"role": types.ROLE_DECODE}, StatusCode.FAILED_PRECONDITION),
    ]:
        assert await code_of(set_role(name, **fields)) is code
    assert (await set_role("d0", clear=True)).instance.role == types.ROLE_DECODE


async def test_instances_are_paged_and_filtered(plane):
    await plane.join("d1", "starting")
    await plane.join("b0", models=["other", "alias"])

    async def pages(size=0, **wanted):
        request, found = pb.ListInstancesRequest(filter=wanted, page_size=size), []
        while request.page_token or not found:
            page = await plane.admin.ListInstances(request)
            found.append([instance.id for instance in page.instances])
            request.page_token = page.next_page_token
        return found

    assert await pages(2) == [["b0", "d0"], ["d1", "p0"]]
    assert await pages(1, role=types.ROLE_DECODE) == [["d0"], ["d1"]]
    assert await pages(state=types.INSTANCE_STATE_STARTING) == [["d1"]]
    assert await pages(model="alias") == [["b0"]]
    assert await pages(id="nobody") == [[]]


async def test_transfers_are_paged_filtered_and_found_by_request(plane):
    first = await plane.transfer("r1", client_request_id="twice")
    second = await plane.transfer("r2", recomputed=True, client_request_id="twice")
    live = (await plane.sidecars["d0"].pair("r3")).transfer_id

    async def ids(**wanted):
        page = await plane.admin.ListTransfers(pb.ListTransfersRequest(filter=wanted))
        return [transfer.id for transfer in page.transfers]

    assert await ids() == await ids(instance="p0", model="m") == [live, second, first]
    assert await ids(live=True) == [live]
    assert await ids(state=types.TRANSFER_STATE_RECOMPUTED) == [second]
    assert await ids(request_id="twice") == [second, first]
    assert await ids(instance="p9") == await ids(model="other") == []

    page = await plane.admin.ListTransfers(pb.ListTransfersRequest(page_size=2))
    await plane.transfer("newer")
    rest = await plane.admin.ListTransfers(pb.ListTransfersRequest(page_token=page.next_page_token))
    assert ([transfer.id for transfer in rest.transfers], rest.next_page_token) == ([first], "")
    assert not rest.transfers[0].attempts[0].chunks

    found = (await plane.admin.GetTransfer(pb.GetTransferRequest(id="twice"))).transfer
    assert (found.id, len(found.attempts[0].chunks)) == (second, 1)


async def test_a_watch_follows_an_instance_through_a_drain(plane):
    decode = plane.sidecars["d0"]
    await decode.say(m.ask("r1", 5))
    watch = plane.admin.WatchInstances(pb.WatchInstancesRequest(filter={"id": "d0"}))
    assert (await watch.read()).instance.state == types.INSTANCE_STATE_READY
    await plane.admin.EvictInstance(pb.EvictInstanceRequest(id="p0"))
    await plane.admin.DrainInstance(pb.DrainInstanceRequest(id="d0"))
    assert (await watch.read()).instance.state == types.INSTANCE_STATE_DRAINING
    await decode.say(m.done("r1"))
    assert (await watch.read()).instance.state == types.INSTANCE_STATE_DRAINED
    await plane.admin.ResumeInstance(pb.ResumeInstanceRequest(id="d0"))
    assert (await watch.read()).instance.state == types.INSTANCE_STATE_READY
    await plane.admin.SetInstanceRole(pb.SetInstanceRoleRequest(id="d0", role=types.ROLE_BOTH))
    assert (await watch.read()).instance.role == types.ROLE_BOTH
    await decode.stream.done_writing()
    assert (await watch.read()).removed


async def test_a_watch_of_live_transfers_sees_each_to_its_end(plane):
    prefill, decode = plane.sidecars.values()
    leg = await decode.pair("r1")
    watch = plane.admin.WatchTransfers(pb.WatchTransfersRequest(filter={"live": True}))
    assert (await watch.read()).transfer.state == types.TRANSFER_STATE_PAIRED
    await prefill.say(m.announced(leg, 0, 512))
    assert (await watch.read()).transfer.state == types.TRANSFER_STATE_ANNOUNCED

    cancel = pb.CancelTransferRequest(id=leg.transfer_id)
    cancelled = (await plane.admin.CancelTransfer(cancel)).transfer
    assert cancelled.failure.reason == types.FAILURE_REASON_OPERATOR
    assert (await watch.read()).transfer == cancelled
    assert (await prefill.hear("command")).release.lease_id == leg.lease_id
    assert (await decode.hear("transfer_ended")).fail_request
    assert await code_of(plane.admin.CancelTransfer(cancel)) is StatusCode.FAILED_PRECONDITION


async def test_bad_requests_get_the_standard_codes(plane):
    admin = plane.admin
    for call in [
        admin.GetInstance(pb.GetInstanceRequest(id="nobody")),
        admin.DrainInstance(pb.DrainInstanceRequest(id="nobody")),
        admin.GetTransfer(pb.GetTransferRequest(id="x" * 100_000)),
        admin.CancelTransfer(pb.CancelTransferRequest(id="nothing")),
    ]:
        assert await code_of(call) is StatusCode.NOT_FOUND
    for call in [
        admin.GetInstance(pb.GetInstanceRequest()),
        admin.GetTransfer(pb.GetTransferRequest()),
        admin.SetInstanceRole(pb.SetInstanceRoleRequest(id="d0")),
        admin.ListInstances(pb.ListInstancesRequest(page_token="before:1")),
        admin.ListInstances(pb.ListInstancesRequest(filter={"role": 99})),
        admin.ListTransfers(pb.ListTransfersRequest(page_token="before:x")),
        admin.UpdatePolicy(pb.UpdatePolicyRequest(policy={"checksum": True})),
        admin.UpdatePolicy(pb.UpdatePolicyRequest(update_mask={"paths": ["colour"]})),
    ]:
        assert await code_of(call) is StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    "bad",
    [
        {"max_attempts": 0},
        {"overlap": 0},
        {"queue_timeout": duration(-1)},
        {"stall_timeout": duration(10), "silence_timeout": duration(21)},
    ],
)
async def test_a_policy_applies_whole_or_not_at_all(plane, bad):
    before = await plane.admin.GetPolicy(pb.GetPolicyRequest())
    call = plane.admin.UpdatePolicy(update(checksum=True, **bad))
    assert await code_of(call) is StatusCode.INVALID_ARGUMENT
    details = await call.details()
    assert all(name in details for name in bad)
    assert await plane.admin.GetPolicy(pb.GetPolicyRequest()) == before


async def test_a_new_policy_reaches_the_sidecars_and_the_next_request(plane):
    change = update(min_remote_tokens=2000, queue_timeout=duration(1.5))
    assert (await plane.admin.UpdatePolicy(change)).policy.min_remote_tokens == 2000
    settings, answer = await plane.sidecars["d0"].say(m.ask("r1"))
    assert settings.settings.queue_timeout == duration(1.5)
    assert answer.pairing.local_reason == "short_prompt"


async def test_a_change_that_cannot_be_stored_is_not_made(plane, tmp_path):
    (tmp_path / "control.db").write_bytes(b"no longer a database")
    call = plane.admin.DrainInstance(pb.DrainInstanceRequest(id="d0"))
    assert await code_of(call) is StatusCode.INTERNAL
    assert "control.db" in await call.details()
    found = await plane.admin.GetInstance(pb.GetInstanceRequest(id="d0"))
    assert found.instance.state == types.INSTANCE_STATE_READY


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
async def test_grpcurl_lists_and_calls_by_reflection(tmp_path):
    async with control_plane(tmp_path, admin_token=Token("sesame")) as plane:
        await plane.join("d0")
        grpcurl = "grpcurl", "-plaintext", "-H", "authorization: Bearer sesame"
        assert "kvrelay.v1.AdminService" in await output_of(*grpcurl, plane.address, "list")
        call = "-d", '{"id": "d0"}', plane.address, "kvrelay.v1.AdminService/GetInstance"
        assert json.loads(await output_of(*grpcurl, *call))["instance"]["role"] == "ROLE_DECODE"
