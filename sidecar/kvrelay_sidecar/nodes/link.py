"""What both ends of a link between nodes must agree on. `nodes.proto` defines the messages."""

import importlib.metadata
from dataclasses import dataclass
from typing import Self

from kvrelay_core.address import Address
from kvrelay_core.errors import SetupError
from kvrelay_core.parallelism import NodeSpan, Parallelism
from kvrelay_sidecar.config import SidecarConfig

LOST_SECONDS = 30.0
"""After this much silence a node counts as lost, and the engine restarts. Requests move elsewhere
much sooner. This is long because an engine survives a short partition, and reloads slowly."""


@dataclass(frozen=True, slots=True)
class NodeGroup:
    """This node's place in an engine that spans hosts, and the settings that all nodes share."""

    span: NodeSpan
    head: Address
    """The address at which the head's sidecar accepts links."""
    settings: dict[str, str]
    """The values that must be equal on every node, by the names that an operator knows."""

    @classmethod
    def of(cls, config: SidecarConfig, asked: Parallelism, span: NodeSpan) -> Self:
        _check(config, span)
        settings = {
            "kvrelay's version": importlib.metadata.version("kvrelay"),
            "--transport": config.transport,
            "--remote-experts": config.experts.to_json() if config.experts else "off",
            "--nnodes": span.nodes,
            "--master-port": span.master.port,
            "--tensor-parallel-size": asked.tp,
            "--pipeline-parallel-size": asked.pp,
        }
        head = Address(span.master.host, config.node_port)
        return cls(span, head, {name: str(value) for name, value in settings.items()})


def _check(config: SidecarConfig, span: NodeSpan) -> None:
    if config.kv_listen.is_loopback and not span.master.is_loopback:
        raise SetupError(
            f"the engine spans hosts, which cannot reach a KV listener on {config.kv_listen.host}: "
            "pass --listen 0.0.0.0:8000, or --kv-listen with an address that they can reach"
        )
    if span.master.is_loopback and not config.kv_listen.is_loopback:
        raise SetupError(
            f"the engine's other hosts cannot find its head at {span.master.host}: "
            "give every node's `vllm serve` the --master-addr of node 0"
        )
    if config.experts and span.nodes_per_engine < span.nodes:
        raise SetupError("--remote-experts does not support data-parallel ranks that span hosts")
    if config.start_locks:
        raise SetupError("--start-lock does not support an engine that spans hosts")
