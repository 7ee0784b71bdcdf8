"""1P+1D whose engines take every setting from a --config file, with every credential in a file."""

import contextlib
import json

import pytest

import kvrelay.client
from tests.certificates import Authority
from tests.engines.fleet import Fleet, http
from tests.engines.models import tiny_args, tiny_model

ORIGIN, SLOTS = "https://app.example", 2
TENANTS = """
team: {keys: [team-key]}
other: {keys: [other-key]}
apart: {keys: [apart-key], own_cache: true}
limited: {keys: [limited-key], max_requests: 1}
"""


def issue(authority, folder):
    return authority.issue(folder, ["127.0.0.1"], ["localhost"])


def key(name):
    return {"authorization": f"Bearer {name}-key"}


class FleetWithFiles(Fleet):
    def __init__(self, folder):
        self.authority = Authority()
        self.tls, self.api_tls = (issue(self.authority, folder / name) for name in ("tls", "api"))
        texts = {"CLUSTER_TOKEN": "members", "ADMIN_TOKEN": "operators", "TENANTS": TENANTS}
        self.files = {name: folder / name.lower() for name in texts}
        for name, text in texts.items():
            self.files[name].write_text(text)
        env = {f"KVRELAY_{name}_FILE": str(file) for name, file in self.files.items()}
        super().__init__(folder, env, self.tls)

    def connect(self, tls):
        token = self.files["ADMIN_TOKEN"].read_text().split()[0]
        credentials = tls.grpc_client()
        return kvrelay.client.connect(
            self.address, token=token, credentials=credentials, timeout=60
        )


@pytest.fixture(scope="package")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drop-in")
    with contextlib.closing(FleetWithFiles(folder)) as fleet:
        settings = {
            "api-key": ["engine-key", "second-key"],
            "ssl-certfile": str(fleet.api_tls.cert),
            "ssl-keyfile": str(fleet.api_tls.key),
            "enable-ssl-refresh": True,
            "root-path": "/llm",
            "allowed-origins": json.dumps([ORIGIN]),
            "enable-lora": True,
            "enable-prompt-tokens-details": True,
        }
        (folder / "vllm.yaml").write_text(json.dumps(settings))
        args = [*tiny_args(), "--max-num-seqs", SLOTS, "--config", folder / "vllm.yaml"]
        for name in ("prefill-0", "decode-0"):
            instance = fleet.serve(name, tiny_model(), args, proxied=False)
            instance.url = instance.url.replace("http:", "https:")
            instance.http = http(instance.url)
            instance.http.headers.update(key("team"))
        fleet.wait_ready()
        yield fleet


@pytest.fixture
def fleet(running):
    yield running
    running.assert_clean()
