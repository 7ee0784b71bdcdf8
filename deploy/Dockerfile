FROM python:3.11-slim-bookworm

# curl runs the health checks. vLLM links to libnuma, and compiles some kernels as it runs.
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl g++ libnuma1 \
    && rm -rf /var/lib/apt/lists/*

# cpu: the pinned community build of vLLM. gpu: the makers' own.
ARG FLAVOR=cpu
RUN --mount=type=bind,target=/src --mount=type=cache,target=/root/.cache/pip \
    python /src/scripts/install.py /opt/kvrelay "$FLAVOR"
ENV PATH=/opt/kvrelay/bin:$PATH

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home kvrelay \
    && install -d -o kvrelay -g kvrelay \
        /var/lib/kvrelay /home/kvrelay/.cache /home/kvrelay/.cache/huggingface
USER 10001
WORKDIR /home/kvrelay
CMD ["kvrelay", "--help"]
