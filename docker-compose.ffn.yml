# Serves a mixture-of-experts model with its experts in a pool of FFN workers, which the prefill
# and decode engines share:
#
#   docker compose -f docker-compose.yml -f docker-compose.ffn.yml up --build --wait
#
# The pool is two shards, each with half of the layers. `--scale ffn=4` gives each a replica.
# docs/experts.md has the rest.

x-attention: &attention
  command: >-
    kvrelay sidecar --remote-experts --
    vllm serve "${KVRELAY_MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}"
    --enforce-eager --dtype float32 --max-num-batched-tokens 512 --max-model-len 4096
    ${KVRELAY_VLLM_ARGS:-}
  environment:
    KVRELAY_MICRO_BATCHES: ${KVRELAY_MICRO_BATCHES:-1}
    KVRELAY_SPLIT_BY: ${KVRELAY_SPLIT_BY:-request}
  # Engines stop first, and need the workers to finish their requests.
  depends_on:
    ffn:
      condition: service_started

services:
  prefill: *attention
  decode: *attention

  ffn:
    extends:
      file: docker-compose.yml
      service: prefill
    command: >-
      kvrelay ffn "${KVRELAY_MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}"
      --listen 0.0.0.0:7080 --http 0.0.0.0:8000 --
      --dtype float32 --max-num-batched-tokens 512 --max-model-len 4096
      --pipeline-parallel-size 2 ${KVRELAY_VLLM_ARGS:-}
    secrets: !override [cluster_token]
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://localhost:8000/health"]
