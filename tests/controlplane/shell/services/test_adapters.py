import asyncio

import grpc
import pytest

from kvrelay.v1 import admin_pb2 as pb
from kvrelay_controlplane.shell.store.copying import copy
from kvrelay_controlplane.shell.store.sqlite import SqliteStore
from tests.controlplane import messages as m
from tests.controlplane.wire import control_plane


def load(plane, name="a", path="/a", model=""):
    adapter = {"name": name, "path": path, "model": model}
    return plane.admin.LoadAdapter(pb.LoadAdapterRequest(adapter=adapter))


async def test_adapters_are_stored_copied_and_told_to_each_sidecar_that_joins(tmp_path):
    async with control_plane(tmp_path) as plane:
        loaded = [(await load(plane, name, model="m")).status.adapter for name in "bac"]
        await plane.admin.UnloadAdapter(pb.UnloadAdapterRequest(name="c"))
    copy(SqliteStore(tmp_path / "control.db"), other := SqliteStore(tmp_path / "other.db"))
    async with control_plane(tmp_path, store=other) as plane:
        (register := m.register("d0")).status.loads_adapters = True
        told = await (await plane.open(register)).hear("adapters")
    assert list(told.adapters) == [loaded[1], loaded[0]]


async def test_a_load_waits_for_the_engines_and_names_those_that_cannot(tmp_path):
    async with control_plane(tmp_path) as plane:
        await plane.join("p0")
        (register := m.register("d0")).status.loads_adapters = True
        await (sidecar := await plane.open(register)).hear("adapters")
        loading = asyncio.ensure_future(load(plane))
        (adapter,) = (await sidecar.hear("adapters")).adapters
        assert adapter.model == "m" and not loading.done()
        register.status.models.add(name="a", revision=adapter.revision)
        await sidecar.say(register.status)
        status = (await loading).status
    assert status.loaded == ["d0"] and "too old" in status.failed["p0"]


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"name": "a b"}, "a name has"),
        ({"path": "someone/adapter"}, "download an adapter from a hub first"),
        ({"model": "absent"}, "of those served: m, other"),
        ({}, "name its model"),
    ],
)
async def test_a_bad_adapter_is_refused(tmp_path, fields, says):
    async with control_plane(tmp_path) as plane:
        await plane.join("d0")
        await plane.join("d1", models=["other"])
        with pytest.raises(grpc.aio.AioRpcError, match=says) as refusal:
            await load(plane, **fields)
        assert not (await plane.admin.ListAdapters(pb.ListAdaptersRequest())).adapters
    assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT
