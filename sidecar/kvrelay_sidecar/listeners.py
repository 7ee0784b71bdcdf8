"""Opens a sidecar's listeners, checks that exposed ones are guarded, and finds their addresses."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import grpc

from kvrelay.v1.connector_pb2_grpc import (
    ConnectorServiceServicer,
    add_ConnectorServiceServicer_to_server,
)
from kvrelay.v1.experts_pb2_grpc import ExpertServiceServicer, add_ExpertServiceServicer_to_server
from kvrelay_core.address import Address, advertised, check_exposure
from kvrelay_core.credentials import API_KEY, CLUSTER_TOKEN
from kvrelay_core.engine_config import DEFAULT_CONNECTOR_ADDRESS, ConnectorConfig
from kvrelay_core.errors import SetupError
from kvrelay_core.rpc import SERVER_OPTIONS, bind
from kvrelay_sidecar.config import SidecarConfig
from kvrelay_sidecar.gateway.tenants import Tenants
from kvrelay_sidecar.keys import client_key


def check_exposures(config: SidecarConfig) -> None:
    """Refuse any listener that other hosts could reach without a credential."""
    insecure, has_keys, fix = (
        config.insecure,
        bool(Tenants.from_env(client_key(config))),
        f"set {API_KEY}",
    )
    check_exposure("the gateway", config.listen, guarded=has_keys, insecure=insecure, fix=fix)
    config.credentials.check_exposure("the peer listener", config.peer_listen, insecure=insecure)
    check_kv_exposure(config)


def check_kv_exposure(config: SidecarConfig) -> None:
    config.credentials.check_exposure("the KV listener", config.kv_listen, insecure=config.insecure)


def reached_at(config: SidecarConfig, bound: Address) -> Address:
    """The address to give to others for a listener that is bound to `bound`."""
    return advertised(bound, config.advertise, towards=config.control)


def connector_config(config: SidecarConfig, connector_address: str) -> ConnectorConfig:
    kv_advertise = config.kv_advertise or reached_at(config, config.kv_listen)
    return ConnectorConfig(
        sidecar=connector_address,
        kv_listen=str(config.kv_listen),
        kv_advertise="" if kv_advertise == config.kv_listen else str(kv_advertise),
        insecure=config.insecure,
        transport=config.transport,
    )


@asynccontextmanager
async def connector_listener(
    config: SidecarConfig,
    private_dir: Path,
    relay: ConnectorServiceServicer | None = None,
    experts: ExpertServiceServicer | None = None,
) -> AsyncIterator[str]:
    """Serve the engine's gRPC streams, and yield the address that the engine should use."""
    private = f"unix:{private_dir / 'connector.sock'}"
    target = config.connector_listen or (
        DEFAULT_CONNECTOR_ADDRESS if config.engine_url else private
    )
    address = None if target.startswith("unix:") else Address.parse(target)
    if address and not address.is_loopback:
        raise SetupError(f"--connector-listen must be unix:PATH or on loopback, not {target}")
    if address and config.credentials.tls and not config.credentials.token:
        raise SetupError(
            f"mutual TLS does not guard the connector's listener on {target}: "
            f"set {CLUSTER_TOKEN} too, or use --connector-listen unix:PATH"
        )
    server = grpc.aio.server(options=SERVER_OPTIONS)
    if relay:
        add_ConnectorServiceServicer_to_server(relay, server)
    if experts:
        add_ExpertServiceServicer_to_server(experts, server)
    port = bind(server, "the connector's listener", target)
    await server.start()
    try:
        yield str(replace(address, port=port)) if address else target
    finally:
        await server.stop(None)
