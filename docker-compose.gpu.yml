# Gives each instance the makers' `vllm` and an NVIDIA GPU:
#
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
#
# It has been validated as a file, and has not run on a GPU. docs/gpus.md has the rest.
#
# Docker gives every replica the host's first GPU. Engines that measure one GPU's free memory are
# charged for each other, so each gets a KV cache of a fixed 2 GiB, and asks only that a fifth of
# the GPU be free. GPU_MEMORY_UTILIZATION replaces both by a measured share, for which the engines
# load in turn, by a lock on the volume that they share.
#
# For a GPU each, define one service per GPU with `device_ids` in place of `count`, and without
# KVRELAY_START_LOCK.

x-gpu-instance: &gpu-instance
  build:
    args:
      FLAVOR: gpu
  command: >-
    kvrelay sidecar -- vllm serve "${KVRELAY_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"
    --gpu-memory-utilization ${GPU_MEMORY_UTILIZATION:-0.2 --kv-cache-memory-bytes 2G}
    ${KVRELAY_VLLM_ARGS:-}
  environment:
    KVRELAY_START_LOCK: /home/kvrelay/.cache/huggingface/gpu-0.lock
    VLLM_TARGET_DEVICE: !reset null
    VLLM_CPU_KVCACHE_SPACE: !reset null
    VLLM_CPU_OMP_THREADS_BIND: !reset null
  healthcheck:
    # The last engine waits for the three before it.
    start_period: 40m
  # The staging buffers are pinned, and so is whatever RDMA registers.
  ulimits:
    memlock: -1
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: 1
            capabilities: [gpu]

services:
  prefill: *gpu-instance
  decode: *gpu-instance
