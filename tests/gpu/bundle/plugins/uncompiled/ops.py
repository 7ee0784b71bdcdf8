"""Importing this registers the few compiled ops that vLLM cannot be configured to do without."""

from types import SimpleNamespace

import torch

_library = torch.library.Library("_C", "FRAGMENT")


def _op(schema):
    def register(function):
        _library.define(function.__name__ + schema)
        _library.impl(function.__name__, function, "CompositeImplicitAutograd")
        return function

    return register


@_op("(Tensor(a) tensor) -> Tensor(a)")
def weak_ref_tensor(tensor):
    """A strong reference does as well. CUDA graphs then cannot share their outputs' memory."""
    return tensor.detach()


@_op("(Tensor(a!) out, Tensor gate_and_up) -> ()")
def silu_and_mul(out, gate_and_up):
    gate, up = gate_and_up.chunk(2, -1)
    torch.mul(torch.nn.functional.silu(gate), up, out=out)


@_op("(Tensor pinned) -> Tensor")
def get_cuda_view_from_cpu_tensor(pinned):
    """Under unified addressing, a GPU reaches pinned host memory at the host's own address."""
    device = torch.device("cuda", torch.cuda.current_device())
    if not pinned.numel():
        return torch.empty_like(pinned, device=device)
    assert pinned.is_pinned() and pinned.is_contiguous()
    interface = {
        "data": (pinned.data_ptr(), False),
        "shape": (pinned.nbytes,),
        "typestr": "|u1",
        "version": 2,
    }
    # The view keeps this object alive, and so the memory.
    memory = SimpleNamespace(__cuda_array_interface__=interface, owner=pinned)
    return torch.as_tensor(memory, device=device).view(pinned.dtype).view(pinned.shape)


# vLLM asks these as it is imported.
for _question in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8"):
    _library.define(f"cutlass_{_question}(int capability) -> bool")
    _library.impl(f"cutlass_{_question}", lambda _: False, "CompositeImplicitAutograd")

# vLLM calls this as an engine stops, and torch 2.11 has it only under its older name.
if not hasattr(torch.accelerator, "empty_host_cache"):
    torch.accelerator.empty_host_cache = torch._C._host_emptyCache
