"""The flags of `vllm serve` that concern the sidecar, on the command line or in its --config.

Clients talk to the sidecar, so it takes over the flags about the listener. It refuses those that
could have no effect. Every other flag reaches the engine and works there.
"""

import ssl
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import Self

from kvrelay_core.engine_arguments import EngineArguments
from kvrelay_core.errors import SetupError
from kvrelay_core.tls import TlsFiles

API_SERVER_MODULE = "vllm.entrypoints.launchers.api_server.entry"

_OWN_DISAGGREGATION = "it is for vLLM's own disaggregation, whose routes and fields are not served"
_HIDDEN_ROUTES = "its routes would change an engine behind the control plane's back"
REFUSED = {
    "--uds": "the sidecar sets it itself",
    "--grpc": "clients reach the cluster over HTTP",
    "--grpc-port": "clients reach the cluster over HTTP",
    "--data-parallel-multi-port-external-lb": "the control plane balances the ranks",
    "--tokens-only": _OWN_DISAGGREGATION,
    "--enable-scale-out": _OWN_DISAGGREGATION,
    "--enable-prompt-token-ids": _OWN_DISAGGREGATION,
    "--mm-tensor-refs-config": _OWN_DISAGGREGATION,
    "--enable-elastic-ep": _HIDDEN_ROUTES,
    "--enable-fault-tolerance": _HIDDEN_ROUTES,
    "--weight-transfer-config": _HIDDEN_ROUTES,
}


def start_of_arguments(command: Sequence[str]) -> int | None:
    """Where vLLM's own arguments begin, or None if the command does not name vLLM."""
    for position, (before, word) in enumerate(pairwise(command)):
        if word == API_SERVER_MODULE or (Path(before).name, word) == ("vllm", "serve"):
            return position + 2
    return None


@dataclass(frozen=True, slots=True, repr=False)
class ServerFlags:
    """Each field is the flag of the same name, and is None if that was not given."""

    # The sidecar's own listener follows these.
    host: str | None
    port: int | None
    root_path: str | None
    api_key: list[str] | None
    ssl_certfile: Path | None
    ssl_keyfile: Path | None
    ssl_ca_certs: Path | None
    ssl_cert_reqs: int | None
    ssl_ciphers: str | None
    h11_max_incomplete_event_size: int | None
    h11_max_header_count: int | None

    # The sidecar only needs to know of these.
    headless: bool | None
    enable_lora: bool | None
    api_server_count: int | None
    load_format: str | None
    reasoning_parser: str | None
    otlp_traces_endpoint: str | None
    disable_access_log_for_endpoints: str | None

    refused: list[str]

    @classmethod
    def of(cls, command: Sequence[str]) -> Self:
        """A wrapper script is taken to pass its arguments on to vLLM."""
        start = start_of_arguments(command)
        parser = EngineArguments(reads_config=bool(start))
        for flag in ("--host", "--root-path", "--ssl-ciphers", "--load-format"):
            parser.add_argument(flag)
        for flag in ("--reasoning-parser", "--otlp-traces-endpoint"):
            parser.add_argument(flag)
        parser.add_argument("--disable-access-log-for-endpoints")
        for flag in ("--ssl-certfile", "--ssl-keyfile", "--ssl-ca-certs"):
            parser.add_argument(
                flag, type=lambda text: None if text in ("", "None") else Path(text)
            )
        for flag in ("--port", "--h11-max-incomplete-event-size", "--h11-max-header-count"):
            parser.add_argument(flag, type=int)
        parser.add_argument("--ssl-cert-reqs", type=int, choices=list(map(int, ssl.VerifyMode)))
        parser.add_argument("--api-server-count", "-asc", type=int)
        parser.add_argument("--api-key", nargs="+")
        for flag in ("--headless", "--enable-lora"):
            parser.add_argument(flag, action="store_true", default=None)
        for flag in REFUSED:
            parser.add_argument(flag, nargs="?", const=True, dest=flag)
        found = vars(parser.read(command[start or 1 :]))
        dotted = {word.partition(".")[0] for word in found["others"]}
        found["refused"] = [flag for flag in REFUSED if found[flag] or flag in dotted]
        return cls(**{field.name: found[field.name] for field in fields(cls)})

    def check(self) -> None:
        if self.refused:
            flag = self.refused[0]
            raise SetupError(f"remove the engine's {flag}: {REFUSED[flag]}")
        if (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs) and not self.ssl_certfile:
            raise SetupError("the engine's other --ssl-* flags need --ssl-certfile")

    def tls(self) -> ssl.SSLContext | None:
        if not self.ssl_certfile:
            return None
        files = TlsFiles(self.ssl_certfile, self.ssl_keyfile, self.ssl_ca_certs)
        return files.server_context(ssl.VerifyMode(self.ssl_cert_reqs or 0), self.ssl_ciphers or "")

    @property
    def header_limits(self) -> dict[str, int]:
        """The --h11-* flags, as arguments for aiohttp's server."""
        size, count = self.h11_max_incomplete_event_size, self.h11_max_header_count
        limits = {"max_line_size": size, "max_field_size": size, "max_headers": count}
        return {name: limit for name, limit in limits.items() if limit}
