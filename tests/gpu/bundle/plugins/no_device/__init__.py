"""A vLLM platform plug-in that takes the `uncompiled` one through a dry run of an H100's work.

vLLM's own CUDA platform and GPU worker run, and take the branches that they would on the device.
Tensors lie on the CPU. Each Triton kernel is compiled for the H100, and is then not launched, so
the engine's answers mean nothing. What a dry run does find is a module or a compiled op that the
bundle lacks, and a call or a kernel that the host's older torch or Triton does not accept.
"""

import uncompiled


def activate():
    from no_device import cuda, kernels  # noqa: F401

    uncompiled.activate()
    return "no_device.platform.DryRunPlatform"
