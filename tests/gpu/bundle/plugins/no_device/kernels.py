"""Importing this makes Triton compile each kernel for an H100, and launch none."""

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime import JITFunction

from no_device.cuda import H100

_run = JITFunction.run


def _compile_only(function, *args, grid, warmup, **kwargs):
    kernel = _run(function, *args, grid=grid, warmup=True, **kwargs)
    assert kernel.metadata.shared <= H100.shared_memory_per_block_optin, kernel.name
    return kernel


JITFunction.run = _compile_only
CudaDriver.__init__ = lambda self: None  # It would build a module against the driver's library.
CudaDriver.is_active = staticmethod(lambda: True)
CudaDriver.get_current_device = CudaDriver.get_current_stream = lambda *_: 0
CudaDriver.get_current_target = lambda self: GPUTarget("cuda", 10 * H100.major + H100.minor, 32)
