"""The role that we give vLLM opens nothing to clients, and costs a load none of its safety."""

import json
from unittest import mock

import pytest

from kvrelay_core.engine_config import ConnectorConfig

pytestmark = [pytest.mark.slow, pytest.mark.every_release]

OURS = json.loads(ConnectorConfig().kv_transfer_config())
RELEASED = OURS | {"kv_role": "kv_both"}


@pytest.fixture
def configure(engine_env):
    """vLLM's configuration of a model that takes images, under these transfer settings."""
    from vllm.config import KVTransferConfig, MultiModalConfig, VllmConfig

    from tests.connector.stepped import make_config

    def configure(transfer, **media):
        model = make_config().model_config
        model.multimodal_config = MultiModalConfig(**media)
        transfer = transfer and KVTransferConfig(**transfer)
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            return VllmConfig(model_config=model, kv_transfer_config=transfer)

    return configure


def accepted(config):
    media = config.model_config.multimodal_config
    return media.enable_mm_embeds, media.allow_missing_mm_embeddings


@pytest.mark.parametrize("asked", [False, True])
def test_clients_may_send_embeddings_only_if_they_could_to_plain_vllm(configure, asked):
    ours, plain = (configure(transfer, enable_mm_embeds=asked) for transfer in (OURS, None))
    assert accepted(ours) == accepted(plain) == (asked, False)


@pytest.mark.parametrize(("transfer", "warned"), [(RELEASED, True), (OURS, False)])
def test_an_engine_with_a_consumers_role_is_told_what_that_opens(configure, transfer, warned):
    from kvrelay_connector.adapter import kv_role

    with mock.patch.object(kv_role.logger, "warning") as warning:
        kv_role.warn_of_forced_embeddings(configure(transfer))
    assert warning.called == warned


def test_a_block_is_not_reused_while_a_step_may_still_write_it(start):
    scheduler = start(asynchronous=True).scheduler
    assert scheduler.defer_block_free
    assert not scheduler.vllm_config.kv_transfer_config.is_kv_consumer
