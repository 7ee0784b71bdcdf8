# A cluster on CPUs: the control plane, two prefill and two decode instances, Jaeger and Prometheus.
#
#   make secrets && docker compose up --build --wait
#   docker compose up --detach --scale prefill=3
#
# KVRELAY_MODEL, KVRELAY_VLLM_ARGS and HF_TOKEN go to the engines, each of which takes about 4 GB of
# memory. docs/deployment.md has the rest.
name: kvrelay

x-kvrelay: &kvrelay
  build: &build
    context: .
    dockerfile: deploy/Dockerfile
  init: true
  restart: unless-stopped

x-environment: &environment
  KVRELAY_CLUSTER_TOKEN_FILE: /run/secrets/cluster_token
  KVRELAY_LOG_FORMAT: json
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4317

x-instance-environment: &instance-environment
  <<: *environment
  KVRELAY_API_KEY_FILE: /run/secrets/api_key
  KVRELAY_CONTROL: control:7070
  KVRELAY_LISTEN: 0.0.0.0:8000
  KVRELAY_DRAIN_TIMEOUT: 60
  HF_TOKEN: # Passed on only if it is set.
  VLLM_TARGET_DEVICE: cpu
  VLLM_CPU_KVCACHE_SPACE: 1
  VLLM_CPU_OMP_THREADS_BIND: nobind
  OMP_NUM_THREADS: ${OMP_NUM_THREADS:-1}
  VLLM_HOST_IP: 127.0.0.1
  GLOO_SOCKET_IFNAME: lo
  VLLM_NO_USAGE_STATS: 1

x-instance: &instance
  <<: *kvrelay
  command: >-
    kvrelay sidecar -- vllm serve "${KVRELAY_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"
    --enforce-eager --dtype float32 --max-num-batched-tokens 512 ${KVRELAY_VLLM_ARGS:-}
  secrets: [cluster_token, api_key]
  volumes:
    - models:/home/kvrelay/.cache/huggingface
  shm_size: 2gb
  # Longer than the drain that SIGTERM starts.
  stop_grace_period: 75s
  depends_on:
    control:
      condition: service_healthy
  healthcheck:
    test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://localhost:8000/ready"]
    interval: 5s
    timeout: 3s
    start_period: 10m
  deploy:
    replicas: 2

services:
  control:
    <<: *kvrelay
    build:
      <<: *build
      args:
        FLAVOR: control
    command: >-
      kvrelay control --listen 0.0.0.0:7070 --http 0.0.0.0:7071
      --store sqlite:////var/lib/kvrelay/control.db
    environment:
      <<: *environment
      KVRELAY_ADMIN_TOKEN_FILE: /run/secrets/admin_token
    secrets: [cluster_token, admin_token]
    volumes:
      - store:/var/lib/kvrelay
    ports:
      - 127.0.0.1:7070:7070
      - 127.0.0.1:7071:7071
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://localhost:7071/health"]
      interval: 5s
      timeout: 3s
      start_period: 30s

  prefill:
    <<: *instance
    environment:
      <<: *instance-environment
      KVRELAY_ROLE: prefill

  decode:
    <<: *instance
    environment:
      <<: *instance-environment
      KVRELAY_ROLE: decode
    ports:
      # Each replica takes one port of the range, and any of them serves the whole cluster.
      - 127.0.0.1:8000-8015:8000

  jaeger:
    image: jaegertracing/all-in-one:1.62.0
    restart: unless-stopped
    environment:
      COLLECTOR_OTLP_GRPC_HOST_PORT: 0.0.0.0:4317
      MEMORY_MAX_TRACES: 50000
    ports:
      - 127.0.0.1:16686:16686
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:14269/"]
      interval: 10s

  prometheus:
    image: prom/prometheus:v3.1.0
    restart: unless-stopped
    secrets: [admin_token]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
    ports:
      - 127.0.0.1:9090:9090
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:9090/-/healthy"]
      interval: 10s

volumes:
  models:
  store:

secrets:
  cluster_token:
    file: ${KVRELAY_SECRETS_DIR:-deploy/secrets}/cluster_token
  admin_token:
    file: ${KVRELAY_SECRETS_DIR:-deploy/secrets}/admin_token
  api_key:
    file: ${KVRELAY_SECRETS_DIR:-deploy/secrets}/api_key
