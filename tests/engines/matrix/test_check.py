"""`kvrelay check` at each precision, and for each kind of cache."""

import contextlib

import pytest

from kvrelay_core.credentials import ADMIN_TOKEN, API_KEY, CLUSTER_TOKEN
from tests.engines import miswiring
from tests.engines.builds import CPU_BUILD
from tests.engines.check_command import assert_misplaced, assert_sound
from tests.engines.fleet import Fleet
from tests.engines.models import TORCH_ROPE, tiny_args, tiny_model

pytestmark = [pytest.mark.engine, pytest.mark.matrix, pytest.mark.every_release]

BFLOAT16 = ["--dtype", "bfloat16"]
# Equal engines on a CPU round exactly alike, which would leave the tolerance nothing to allow for.
TWO_RANKS = ["--tensor-parallel-size", 2]
# Each has a family, arguments for both engines and for prefill, and two layers that are alike.
CASES = {
    "bfloat16": ("llama", BFLOAT16, TWO_RANKS, (1, 2)),
    "data-parallel": ("llama", [], ["--data-parallel-size", 2], (1, 2)),
    "window": ("window", [], [], (0, 2)),
    "recurrent": ("recurrent", TORCH_ROPE if CPU_BUILD else [], [], (0, 2)),
}
if not CPU_BUILD:  # Its fp8 kernels need AVX-512.
    CASES["fp8"] = ("llama", [*BFLOAT16, "--kv-cache-dtype", "fp8"], TWO_RANKS, (1, 2))


@pytest.mark.parametrize("case", CASES)
def test_rounding_passes_and_misplaced_kv_does_not(tmp_path, case):
    family, args, prefill, layers = CASES[case]
    model, args = tiny_model(family), [*tiny_args(max_len=512), *args]
    tokens = {CLUSTER_TOKEN: "members", ADMIN_TOKEN: "operators", API_KEY: "clients"}
    with contextlib.closing(Fleet(tmp_path, tokens)) as fleet:
        fleet.serve("prefill-0", model, [*args, *prefill])
        wiring = miswiring.engine_env(tmp_path)
        fleet.serve("decode-0", model, [*args, *miswiring.ENGINE_ARGS], env=wiring)
        fleet.wait_ready()

        links = assert_sound(fleet, "--all-pairs")
        assert [link["prefill"] for link in links] == fleet["prefill-0"].ids
        assert links[0]["noise"] > 0 or prefill is not TWO_RANKS
        for fault in ({"layers": layers}, {"heads_of": [1]}):
            with miswiring.miswired(tmp_path, **fault):
                assert_misplaced(fleet, "prefill-0", "decode-0")
        fleet.assert_clean()
