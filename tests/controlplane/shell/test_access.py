"""Each listener refuses a missing or wrong credential."""

import base64
import ssl

import aiohttp
import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1.admin_pb2_grpc import AdminServiceStub
from kvrelay_controlplane.shell.server import Config
from kvrelay_core.address import Address
from kvrelay_core.credentials import ClusterCredentials, Token
from kvrelay_core.errors import SetupError
from kvrelay_core.rpc import CHANNEL_OPTIONS
from tests.certificates import issue_certificates
from tests.controlplane import messages as m
from tests.controlplane.wire import ANY_PORT, code_of, control_plane

MEMBER, OPERATOR, WRONG, NONE = Token("member"), Token("operator"), Token("wrong"), Token()
BOTH = {"credentials": ClusterCredentials(MEMBER), "admin_token": OPERATOR}


@pytest.fixture
async def guarded(tmp_path):
    async with control_plane(tmp_path, **BOTH) as plane:
        yield plane


async def test_joining_needs_the_cluster_token(guarded):
    for token in (NONE, WRONG, OPERATOR):
        refused = await guarded.open(m.register("d0"), token.metadata)
        assert await refused.end() is StatusCode.UNAUTHENTICATED
    await guarded.join("d1", metadata=MEMBER.metadata)
    page = await guarded.admin.ListInstances(pb.ListInstancesRequest(), metadata=OPERATOR.metadata)
    assert [instance.id for instance in page.instances] == ["d1"]


async def test_every_admin_call_and_reflection_need_the_admin_token(guarded):
    reflect = reflection_pb2_grpc.ServerReflectionStub(guarded.channel).ServerReflectionInfo
    listing = [reflection_pb2.ServerReflectionRequest(list_services="")]
    for token in (NONE, WRONG, MEMBER):
        for method in pb.DESCRIPTOR.services_by_name["AdminService"].methods:
            request = getattr(pb, method.input_type.name)()
            call = getattr(guarded.admin, method.name)(request, metadata=token.metadata)
            assert await call.code() is StatusCode.UNAUTHENTICATED
        # With nothing to send: gRPC reports a write that meets the refusal as its own error.
        assert await reflect(metadata=token.metadata).code() is StatusCode.UNAUTHENTICATED
    (answer,) = [answer async for answer in reflect(listing, metadata=OPERATOR.metadata)]
    assert "kvrelay.v1.AdminService" in [s.name for s in answer.list_services_response.service]


async def test_health_is_open(guarded):
    check = health_pb2_grpc.HealthStub(guarded.channel).Check
    for service in ("", "kvrelay.v1.AdminService"):
        answer = await check(health_pb2.HealthCheckRequest(service=service))
        assert answer.status == answer.SERVING
    async with aiohttp.request("GET", f"{guarded.url}/health") as response:
        assert response.status == 200


async def test_the_page_its_data_and_the_metrics_need_the_admin_token(guarded):
    def basic(password):
        return "Basic " + base64.b64encode(b"anyone:" + password).decode()

    refused = ["", "Bearer member", "operator", basic(b"wrong"), basic(b"\xff"), "Basic é", "Basic"]
    statuses = dict.fromkeys(refused, 401) | {"Bearer operator": 200, basic(b"operator"): 200}
    async with aiohttp.ClientSession(guarded.url) as session:
        for path in ("/", "/page.js", "/overview", "/metrics"):
            for authorization, status in statuses.items():
                async with session.get(path, headers={"Authorization": authorization}) as response:
                    assert response.status == status, (path, authorization)


async def test_mutual_tls_admits_only_its_own_authoritys_certificates(tmp_path):
    ours, theirs = issue_certificates(tmp_path / "ours"), issue_certificates(tmp_path / "theirs")
    trusted = ours.ca.read_bytes()
    async with control_plane(tmp_path, credentials=ClusterCredentials(tls=ours)) as plane:
        await plane.join("d0")
        assert (await plane.admin.GetStatus(pb.GetStatusRequest())).instances == 1
        identities = [(), (theirs.key.read_bytes(), theirs.cert.read_bytes())]
        channels = [grpc.aio.insecure_channel(plane.address, CHANNEL_OPTIONS)]
        for identity in identities:
            credentials = grpc.ssl_channel_credentials(trusted, *identity)
            channels.append(grpc.aio.secure_channel(plane.address, credentials, CHANNEL_OPTIONS))
        for channel in channels:
            async with channel:
                call = AdminServiceStub(channel).GetStatus(pb.GetStatusRequest())
                assert await code_of(call) is StatusCode.UNAVAILABLE

        browser = ssl.create_default_context(cafile=ours.ca)
        async with aiohttp.ClientSession() as session, session.get(plane.url, ssl=browser) as page:
            assert (page.status, page.url.scheme) == (200, "https")


PUBLIC = Address("0.0.0.0", 7070)


@pytest.mark.parametrize(
    ("listen", "http", "given", "says"),
    [
        (PUBLIC, ANY_PORT, {"admin_token": OPERATOR}, "control plane .*KVRELAY_CLUSTER_TOKEN"),
        (PUBLIC, ANY_PORT, {"credentials": BOTH["credentials"]}, "admin API .*KVRELAY_ADMIN_TOKEN"),
        (ANY_PORT, PUBLIC, {}, "status page .*KVRELAY_ADMIN_TOKEN"),
    ],
)
def test_a_public_listener_needs_its_credentials_or_insecure(listen, http, given, says):
    with pytest.raises(SetupError, match=says):
        Config(listen, http, store=None, **given)
    assert Config(listen, http, store=None, **given, insecure=True)
    assert Config(listen, http, store=None, **BOTH)


def test_the_two_tokens_must_differ():
    with pytest.raises(SetupError, match="must differ"):
        Config(ANY_PORT, ANY_PORT, None, credentials=ClusterCredentials(MEMBER), admin_token=MEMBER)
