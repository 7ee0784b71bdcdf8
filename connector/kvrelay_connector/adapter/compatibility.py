"""Which engines the connector can serve."""

from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVQuantMode

from kvrelay_connector.adapter.vllm_versions import CacheGroup
from kvrelay_core.errors import SetupError
from kvrelay_core.siblings import EXTRA, siblings_in

_OFFLOADING_CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector", "LMCacheMPConnector")
_FORMATS = {KVQuantMode[name] for name in ("NONE", "FP8_PER_TENSOR", "NVFP4", "NVFP4_DS_MLA")}


def check_supported(config: VllmConfig, groups: Sequence[CacheGroup]) -> None:
    """Raise SetupError, naming each feature of this engine that a transfer would get wrong."""
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    device = config.device_config.device_type
    specs = [spec for group in groups for spec in group.specs.values()]
    kinds = sorted({name for group in groups for name in group.unsupported_features})
    formats = {getattr(spec, "kv_quant_mode", KVQuantMode.NONE) for spec in specs}
    unsupported = {
        f"KV caches on {device} devices": device not in ("cpu", "cuda"),
        # It adds workers that vLLM's handshake cannot tell apart.
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "models without a KV cache": not groups,
        f"KV caches of kind {', '.join(kinds)}": bool(kinds),
        f"--kv-cache-dtype {config.cache_config.cache_dtype}": not formats <= _FORMATS,
        # It completes a state after the forward pass, by which time that may have been sent.
        "--use-replayssm": config.cache_config.use_replayssm,
        # Waking up maps other memory under the addresses that peers read.
        "sleep mode": config.model_config.enable_sleep_mode,
        # A sink has no routing for the tokens that it pulled.
        "--enable-return-routed-experts": config.aux_output_config.enabled,
        # vLLM would check only the requests of its own connectors, and skip ours in silence.
        "enable_kv_checksum (use kvrelay's own checksum policy)": getattr(
            transfer, "enable_kv_checksum", False
        ),
        'a kv_load_failure_policy other than "recompute"': (
            transfer is not None and transfer.kv_load_failure_policy != "recompute"
        ),
    }
    if found := [feature for feature, present in unsupported.items() if present]:
        raise SetupError(
            f"kvrelay does not support {' or '.join(found)}. "
            "With the sidecar's --no-connector, the engine serves whole requests"
        )


def refuse_replacement(class_name: str) -> None:
    """Raise SetupError if vLLM looks for this class in kvrelay's module because of offloading.

    For `--kv-offloading-size`, vLLM overwrites the connector's name and keeps its module. A sidecar
    replaces that option, unless the engine is attached or a wrapper script adds it.
    """
    if class_name in _OFFLOADING_CONNECTORS:
        raise SetupError(
            f"with --kv-offloading-size, vLLM replaces kvrelay's connector by {class_name}. "
            "Give that option in the command that the sidecar starts, or else list both connectors "
            "in --kv-transfer-config, as docs/tiers.md shows"
        )


def check_children(extra_config: dict[str, Any]) -> None:
    """Raise SetupError unless a `MultiConnector` has kvrelay's connector and then safe siblings."""
    match extra_config.get("connectors"):
        case [{"kv_connector": "KvRelayConnector"}, *siblings]:
            others = extra_config | {"connectors": siblings}
            if siblings_in({"kv_connector": "MultiConnector", EXTRA: others}) != siblings:
                raise SetupError(
                    "kvrelay's MultiConnector cannot have another among its connectors"
                )
        case _:
            raise SetupError("the first of a MultiConnector's connectors must be KvRelayConnector")
