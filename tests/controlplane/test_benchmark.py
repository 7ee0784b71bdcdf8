"""The benchmark's generator, whose sidecars put the real link in front of the real process."""

import sys

import pytest

from tests.controlplane.wire import output_of

# In a process of its own, since it pins itself to a core.
SMALL_RUN = """
import pathlib, sys, uvloop
from benchmarks import control_plane

control_plane.LIVE_TRANSFERS = 20
run = control_plane.measure(pathlib.Path(sys.argv[1]), 20, rounds=1, seconds=1, rate=50)
print(len(uvloop.run(run).rates))
"""


@pytest.mark.slow
async def test_both_sides_count_every_transfer_of_a_small_run_as_completed(tmp_path, request):
    root = request.config.rootpath
    assert await output_of(sys.executable, "-c", SMALL_RUN, tmp_path, cwd=root) == "1\n"
    assert " completed in " in (tmp_path / "control-20.log").read_text()
