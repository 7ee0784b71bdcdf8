"""Why an engine that also loads KV tells vLLM that it is only a `kv_producer`.

vLLM calls a connector's hooks whatever its role, but it does two things for a consumer:

- It turns on `--enable-mm-embeds`, with which a client can crash a multimodal engine. We never
  send embeddings, so that flag must stay the operator's choice.
- It keeps a freed block from being reused until the steps that write it have ended. Our loads
  need that, and from 0.36 a connector can ask for it with `has_unordered_loads`.
"""

import logging
from collections.abc import Callable

from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

logger = logging.getLogger("vllm.kvrelay")


def ask_to_defer_frees(transfer: KVTransferConfig) -> Callable[[], None]:
    """Do for an older release what `has_unordered_loads` does, and return how to undo it.

    Such a scheduler reads the role once, between making its connector and giving it the block
    pool. So the role is `kv_both` for that moment, and in the scheduler's process alone.
    """
    # Some releases read a MultiConnector's own role, and others those of its children.
    [ours, *_] = transfer.kv_connector_extra_config.get("connectors", [{}])
    declared = transfer.kv_role, ours.get("kv_role")

    def restore() -> None:
        transfer.kv_role, ours["kv_role"] = declared

    if not hasattr(KVConnectorBase_V1, "has_unordered_loads"):
        transfer.kv_role = ours["kv_role"] = "kv_both"
    return restore


def warn_of_forced_embeddings(config: VllmConfig) -> None:
    """An engine that its operator started by hand may still have a consumer's role."""
    transfer, media = config.kv_transfer_config, config.model_config.multimodal_config
    if transfer and transfer.is_kv_consumer and media and media.enable_mm_embeds:
        logger.warning(
            "With the kv_role %s, vLLM turns on --enable-mm-embeds, which is for trusted clients "
            'only. Set "kv_role": "kv_producer", with which kvrelay still prefills and decodes',
            transfer.kv_role,
        )
