from contextlib import AsyncExitStack

import pytest

from kvrelay_core.credentials import API_KEY
from tests.sidecar.rig import Rig


@pytest.fixture
async def rig(monkeypatch):
    for name in (API_KEY, "VLLM_API_KEY", "OTEL_EXPORTER_OTLP_ENDPOINT"):
        monkeypatch.delenv(name, raising=False)
    async with AsyncExitStack() as stack:
        yield Rig(stack)
