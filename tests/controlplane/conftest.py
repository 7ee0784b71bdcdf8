import pytest

from tests.controlplane.wire import control_plane


@pytest.fixture
async def plane(tmp_path):
    """A control plane that p0 and d0 have joined."""
    async with control_plane(tmp_path) as plane:
        await plane.join("p0")
        await plane.join("d0")
        yield plane
