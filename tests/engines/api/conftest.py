"""1P+1D beside a plain engine, with everything on: an adapter, tools, credentials and traces."""

import contextlib

import pytest

from tests.certificates import issue_certificates
from tests.collector import Collector
from tests.engines.fleet import Engine, Fleet
from tests.engines.models import TINY_CHUNK, tiny_args, tiny_model, write_adapter

SECRETS = {
    "KVRELAY_CLUSTER_TOKEN": "secret-of-the-cluster",
    "KVRELAY_ADMIN_TOKEN": "secret-of-the-operators",
    "VLLM_API_KEY": "secret-of-the-clients",
}
API_KEY = SECRETS["VLLM_API_KEY"]
VLLM_ENV = {"VLLM_API_KEY": API_KEY, "VLLM_ENABLE_RESPONSES_API_STORE": "1"}


@pytest.fixture(scope="package")
def collector():
    with contextlib.closing(Collector()) as collector:
        yield collector


@pytest.fixture(scope="package")
def running(tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("api")
    # vLLM on a CPU crashes if it splits a seeded prompt into chunks. Prefill legs have no seed.
    args = [
        *tiny_args(chunk=4096),
        "--enable-prompt-tokens-details",
        "--trust-request-chat-template",
        "--scheduling-policy",
        "priority",
    ]
    args += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    args += ["--enable-lora", "--lora-modules", f"adapter={write_adapter(folder / 'adapter')}"]
    tracing = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "500"}
    tls = issue_certificates(folder / "tls")
    with (
        contextlib.closing(Engine(folder / "plain.log", tiny_model(), args, VLLM_ENV)) as plain,
        contextlib.closing(Fleet(folder, SECRETS | VLLM_ENV | tracing, tls)) as fleet,
    ):
        for name in ("prefill-0", "decode-0"):
            chunks = ["--max-num-batched-tokens", TINY_CHUNK] if name == "prefill-0" else []
            fleet.serve(name, tiny_model(), args + chunks, proxied=False)
        fleet.wait_ready()
        plain.wait_ready()
        for server in (plain, *fleet.instances.values()):
            server.http.headers["authorization"] = f"Bearer {API_KEY}"
        yield fleet, plain


@pytest.fixture
def fleet(running):
    yield running[0]
    running[0].assert_clean()


@pytest.fixture
def plain(running):
    return running[1]
