"""A vLLM platform plug-in, for tests only, that lets the makers' CUDA wheel serve on a CPU.

The API server, the asynchronous scheduler, the GPU model runner and the cache layouts of the
Triton attention backends are vLLM's own. Its small Triton kernels run in Triton's interpreter, and
plain PyTorch stands in for the heavy and the compiled ones. There are no CUDA graphs, no real
streams and no extensible KV cache, and the times say nothing about a GPU.
"""

import os
import sys
from unittest import mock

# Defaults that suit several engines on one small machine. The user's own values win.
_DEFAULTS = {
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    # A forked process need not import vLLM again, which is most of an engine's start.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}


def activate():
    """The entry point. vLLM calls it in each process, before it imports any kernel."""
    import torch

    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    os.environ["TRITON_INTERPRET"] = "1"
    # vLLM turns Triton off if it finds no driver, unless it has been told that it has no GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # vLLM's LLaVA imports this for Pixtral alone. It needs torchvision, which is not installed.
    sys.modules.setdefault("transformers.models.pixtral.image_processing_pixtral", mock.Mock())
    return "standin.platform.StandinPlatform"
