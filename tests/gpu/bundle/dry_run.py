"""Engines start on the CUDA path with no device. Only a bundle runs this, with `--device none`.

As it starts, an engine with graphs warms up with made-up requests that prefill, decode and sample,
so its start takes it through all that serving would.
"""

import contextlib
import os
from pathlib import Path

import pytest

from tests.engines.fleet import Fleet
from tests.engines.models import tiny_model
from tests.gpu.settings import AS_DEPLOYED, EAGER, ENV, GRAPHS

pytestmark = [pytest.mark.gpu, pytest.mark.engine]


@pytest.mark.parametrize("args", [GRAPHS, AS_DEPLOYED, EAGER], ids=["graphs", "deployed", "eager"])
def test_an_engine_starts(tmp_path, args):
    with contextlib.closing(Fleet(tmp_path, ENV)) as fleet:
        instance = fleet.serve("prefill-0", tiny_model(), args)
        fleet.wait_ready()
        with instance.engine_http() as engine:
            for method in ("slow_down_attention", "restore_attention"):
                engine.post("/collective_rpc", json={"method": method}).raise_for_status()

    if args is not EAGER:
        assert "Graph capturing finished" in instance.log.read_text()
        assert any(Path(os.environ["TRITON_CACHE_DIR"]).glob("*/kernel_unified_attention.cubin"))
