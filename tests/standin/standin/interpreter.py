"""Lets vLLM launch its own Triton kernels on CPU tensors, and makes that quick enough."""

from types import SimpleNamespace

import torch
from triton.runtime import interpreter
from vllm.third_party.flash_linear_attention.ops import fused_recurrent
from vllm.v1.worker.gpu import buffer_utils


def install():
    # After each kernel, the interpreter would copy every argument's whole storage onto itself.
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    # It would also patch and restore all of triton.language around each call. Patch it once.
    language = {"tl": interpreter.tl, "core": interpreter.tl.core}
    interpreter._patch_lang(SimpleNamespace(__globals__=language))
    interpreter._patch_lang = lambda _: SimpleNamespace(restore=lambda: None)
    # This module has taken these names from triton.language before the patch.
    fused_recurrent.exp, fused_recurrent.log = interpreter.tl.exp, interpreter.tl.log

    torch.cuda.get_device_capability = lambda *_: (9, 0)  # It only chooses tile sizes.
    torch.Tensor.is_xpu = True  # Some launchers assert `is_cuda or is_xpu`.
    torch.compiler.set_stance("force_eager")  # Some helpers are compiled in every mode.
    buffer_utils.is_uva_available = lambda: True  # A CPU can address host memory.
