"""Which of vLLM's connectors may run beside kvrelay's, in one `MultiConnector`.

Such a connector is a *sibling*. It gives the engine *tiers*: places below the block pool, such as
host memory or a disk, that keep KV which the pool has evicted.
"""

from collections.abc import Iterator
from typing import Any

from kvrelay_core.errors import SetupError

TransferConfig = dict[str, Any]
"""The JSON of one connector, as in vLLM's `--kv-transfer-config`."""

EXTRA = "kv_connector_extra_config"

_BETWEEN_ENGINES = "it moves KV between engines, which kvrelay does itself"
_SYNCHRONOUS = (
    "it loads during the forward pass, so kvrelay could send its blocks to another engine "
    "before it has reported that the load failed"
)
_MADE_UP = "it fills blocks with made-up KV, which kvrelay would send to other engines"

_REFUSED = {
    "KvRelayConnector": "the sidecar adds it to the engine's connectors itself",
    "NixlConnector": _BETWEEN_ENGINES,
    "NixlPullConnector": _BETWEEN_ENGINES,
    "NixlPushConnector": _BETWEEN_ENGINES,
    "MooncakeConnector": _BETWEEN_ENGINES,
    "MooncakePullConnector": _BETWEEN_ENGINES,
    "MoRIIOConnector": _BETWEEN_ENGINES,
    "LMCacheConnectorV1": f"{_SYNCHRONOUS}. Use LMCacheMPConnector",
    "ExampleConnector": _SYNCHRONOUS,
    "DecodeBenchConnector": _MADE_UP,
    "PrefillBenchConnector": _MADE_UP,
    "ExampleHiddenStatesConnector": "an engine has no hidden states for the tokens that it pulled",
    "HiSparseConnector": "kvrelay does not support a KV cache that is resident in host memory",
}


def siblings_in(config: object) -> list[TransferConfig]:
    """The connectors in an operator's config, with a `MultiConnector`'s children in its place.

    Raises SetupError, naming the connector and the setting, for one that would not be safe.
    """
    if not isinstance(config, dict) or not isinstance(extra := config.get(EXTRA, {}), dict):
        raise SetupError(
            f"in --kv-transfer-config, a connector and its {EXTRA} must be JSON objects, "
            f"and this is {config!r}"
        )
    if not isinstance(name := config.get("kv_connector"), str):
        raise SetupError(f"--kv-transfer-config names no kv_connector in {config!r}")
    for setting, why in _hazards(name, config, extra):
        raise SetupError(f"kvrelay cannot be combined with {name}{setting}: {why}")
    if name != "MultiConnector":
        return [config]
    if not isinstance(children := extra.get("connectors"), list):
        raise SetupError(f"in --kv-transfer-config, a MultiConnector's {EXTRA} lacks connectors")
    siblings = [sibling for child in children for sibling in siblings_in(child)]
    if sum(sibling["kv_connector"] == "OffloadingConnector" for sibling in siblings) > 1:
        raise SetupError(
            "kvrelay cannot be combined with two of OffloadingConnector, counting that of "
            "--kv-offloading-size: they would share one buffer. Use secondary_tiers"
        )
    return siblings


def secondary_tiers(extra: dict[str, Any]) -> list[dict[str, Any]]:
    """The tiers behind host memory, in an `OffloadingConnector`'s extra config."""
    tiers = extra.get("secondary_tiers")
    return [tier for tier in tiers if isinstance(tier, dict)] if isinstance(tiers, list) else []


def _hazards(name: str, config: TransferConfig, extra: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if name in _REFUSED:
        yield "", _REFUSED[name]
    if extra.get("sync_load_budget_bytes"):
        yield " with sync_load_budget_bytes", _SYNCHRONOUS
    if not extra.get("load_async", True):
        yield " with load_async off", _SYNCHRONOUS
    if any(tier.get("type") == "p2p" for tier in secondary_tiers(extra)):
        yield " with a p2p tier", _BETWEEN_ENGINES
    if name == "MultiConnector" and extra.get("load_policy"):
        yield " with a load_policy", "kvrelay chooses the one connector that loads a request"
    if config.get("enable_kv_checksum"):
        yield " with enable_kv_checksum", "it would check no transfer. Use the checksum policy"
    if config.get("kv_load_failure_policy", "recompute") != "recompute":
        yield (
            ' with a kv_load_failure_policy other than "recompute"',
            "a broken transfer would fail its request",
        )
