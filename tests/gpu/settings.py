"""How the engines of this folder's tests are started, so that a test can look inside them."""

import os
from pathlib import Path

from tests.engines.models import BLOCK, TINY_CHUNK, few_graphs, tiny_args

DEVICE = os.environ.get("KVRELAY_TESTS_DEVICE", "cuda")
"""Another value is a rehearsal on a CPU: see `bundle/run.py`."""

ENV = {
    "VLLM_LOG_STATS_INTERVAL": "1",
    # NIXL then reads GPU memory in place, as it does by itself only where there is NVLink.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    # These let a test call the worker's extension.
    "VLLM_SERVER_DEV_MODE": "1",
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), os.getenv("PYTHONPATH", ".")]),
}

_INSPECTED = ["--cudagraph-metrics"]
_INSPECTED += ["--worker-extension-cls", "tests.gpu.slow_attention.SlowAttention"]

GRAPHS = [*tiny_args(), *_INSPECTED]
EAGER = [*GRAPHS, "--enforce-eager"]

AS_DEPLOYED = [*_INSPECTED, *few_graphs(TINY_CHUNK), "--max-num-batched-tokens", TINY_CHUNK]
"""vLLM chooses the attention backend, and sizes its extensible cache by the memory that it finds.
It would count another engine's growth as its own, so these engines must start in turn."""
AS_DEPLOYED += ["--dtype", "bfloat16", "--block-size", BLOCK, "--gpu-memory-utilization", 0.1]
AS_DEPLOYED += ["--served-model-name", "tiny", "--max-num-seqs", 8]
