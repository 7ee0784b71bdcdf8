# FLAVOR chooses the image:
#   cpu      kvrelay and the pinned community build of vLLM, for x86-64
#   gpu      kvrelay added to the makers' image of vLLM
#   control  the control plane and the admin commands alone, for x86-64 or arm64
ARG FLAVOR=cpu
ARG VLLM_IMAGE=docker.io/vllm/vllm-openai:v0.36.0

FROM docker.io/library/python:3.11-slim-bookworm AS slim
# curl runs the health checks.
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/kvrelay/bin:$PATH

FROM slim AS control
RUN --mount=type=bind,target=/src --mount=type=cache,target=/root/.cache/pip \
    python /src/scripts/install.py /opt/kvrelay control

FROM slim AS cpu
# vLLM links to libnuma, and compiles some kernels as it runs.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libnuma1 \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,target=/src --mount=type=cache,target=/root/.cache/pip \
    python /src/scripts/install.py /opt/kvrelay cpu

# The makers' image has curl, nvcc for FlashInfer, and the library path at which GKE mounts drivers.
FROM ${VLLM_IMAGE} AS gpu
# Not pip: the makers override torch's pin of NCCL in a setting that only uv reads.
RUN --mount=type=bind,target=/src uv pip install --system --no-cache "/src[nixl,etcd]"

# The default is repeated for buildah 1.28, which would otherwise skip that stage as unused.
FROM ${FLAVOR:-cpu}
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home kvrelay \
    && install -d -o kvrelay -g kvrelay \
        /var/lib/kvrelay /home/kvrelay/.cache /home/kvrelay/.cache/huggingface
USER 10001
WORKDIR /home/kvrelay
# The makers' entry point is `vllm serve`, which would take a command for its own arguments.
ENTRYPOINT []
CMD ["kvrelay", "--help"]
