"""How the engines of the GPU tests are started, so that several share one device."""

import json
import os
from pathlib import Path

from tests.engines.models import BLOCK, TINY_CHUNK

DEVICE = os.environ.get("KVRELAY_TESTS_DEVICE", "cuda")
"""Another value is a rehearsal on a CPU: see `bundle/run.py`."""

ENV = {
    # Triton would round float32 products to TF32, which moves log-probabilities by more than the
    # tests allow.
    "TRITON_F32_DEFAULT": "ieee",
    # The tests are greedy, and FlashInfer may take minutes to build its sampler.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_LOG_STATS_INTERVAL": "1",
    # These let a test call the worker's extension.
    "VLLM_SERVER_DEV_MODE": "1",
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), os.getenv("PYTHONPATH", ".")]),
}

_COMMON = ["--served-model-name", "tiny", "--max-model-len", 4096, "--block-size", BLOCK]
_COMMON += ["--max-num-batched-tokens", TINY_CHUNK, "--max-num-seqs", 8, "--cudagraph-metrics"]
_COMMON += ["--worker-extension-cls", "tests.gpu.slow_attention.SlowAttention"]

# Only in float32 can answers be held to plain vLLM's within 0.001, and FlashAttention has none.
# With a cache of fixed size an engine measures no memory, so all can start at once. vLLM still
# wants its share of the GPU to be free, so that is small.
_EXACT = [*_COMMON, "--dtype", "float32", "--attention-backend", "TRITON_ATTN"]
_EXACT += ["--kv-cache-memory-bytes", 128 << 20, "--gpu-memory-utilization", 0.05]

# A whole chunk of a prompt gets a piecewise graph, and each batch of decodes a full one.
_SIZES = {
    "prefill_cudagraph_capture_token_sizes": [16, TINY_CHUNK],
    "decode_cudagraph_capture_request_sizes": [1, 8],
}
_GRAPHS = ["--compilation-config", json.dumps(_SIZES)]

EAGER = [*_EXACT, "--enforce-eager"]
GRAPHS = [*_EXACT, *_GRAPHS]
AS_DEPLOYED = [*_COMMON, *_GRAPHS, "--dtype", "bfloat16", "--gpu-memory-utilization", 0.25]
"""vLLM chooses the attention backend, and sizes its extensible cache by the memory that it finds.
It would count another engine's growth as its own, so these engines must start in turn."""
