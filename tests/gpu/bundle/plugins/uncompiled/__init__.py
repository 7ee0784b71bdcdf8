"""A vLLM platform plug-in, for tests only, that serves on a GPU without vLLM's compiled modules.

It is vLLM's CUDA platform, with real streams, real CUDA graphs and the extensible KV cache.
Attention, cache writes and sampling are vLLM's Triton kernels, and the other layers are plain
PyTorch. That is enough for a Llama. A model that needs any other compiled op fails with an
AttributeError that names the op.
"""

import os
import sys
import types

# vLLM imports these unconditionally on CUDA. An empty module registers no op.
_COMPILED = ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C")

_SETTINGS = {
    # vLLM's torch.compile passes are written for a newer torch, and fuse its compiled ops. This is
    # its other way to make piecewise graphs, which several large models use by default.
    "VLLM_USE_BREAKABLE_CUDAGRAPH": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


def activate():
    """The entry point. vLLM calls it in each process, before it imports its CUDA platform."""
    from uncompiled import ops  # noqa: F401

    os.environ.update(_SETTINGS)
    for name in _COMPILED:
        sys.modules.setdefault(name, types.ModuleType(name))
    return "uncompiled.platform.UncompiledPlatform"
