"""The ops that the bundle supplies. A fault in one would otherwise show as a broken engine."""

from importlib.util import find_spec

import pytest
import torch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not find_spec("uncompiled"), reason="this is not the offline bundle"),
]


@pytest.fixture
def ops():
    import uncompiled.ops  # noqa: F401

    return torch.ops._C


def test_silu_and_mul_gates_the_second_half_by_the_first(ops):
    gate, up, out = torch.randn(3, 4, 8)
    ops.silu_and_mul(out, torch.cat([gate, up], -1))
    torch.testing.assert_close(out, gate * gate.sigmoid() * up)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float32])
def test_the_device_sees_what_the_host_later_writes_to_pinned_memory(ops, dtype):
    pinned = torch.zeros(3, 5, dtype=dtype, pin_memory=True)
    view = ops.get_cuda_view_from_cpu_tensor(pinned)
    pinned[1] = 1
    assert view.is_cuda and view.sum(1).tolist() == [0, 5, 0]
