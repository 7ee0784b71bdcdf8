"""Recurrent kernels for GPUs save the checkpoint in the middle of a step, to a block of its own."""

import functools

import pytest
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from tests.connector import conftest
from tests.connector.families import BLOCK
from tests.connector.transfers import Transfer, finish, fresh

pytestmark = pytest.mark.slow

engine, engine_env, start = conftest.engine, conftest.engine_env, conftest.start


@pytest.fixture
def state_options(monkeypatch):
    def set_options(**options):
        layer_config = functools.partial(MambaManager.layer_config, **options)
        monkeypatch.setattr(MambaManager, "layer_config", layer_config)

    return set_options


def test_a_checkpoint_outside_the_block_table_travels_too(engine, state_options):
    state_options(num_prefill_checkpoint_blocks=1, prefill_checkpoint_alignment=16)
    p, d, prompt = engine("recurrent"), engine("recurrent"), fresh(5 * BLOCK + 7)
    transfer = Transfer(p, d, prompt)
    assert [chunk.end_token // BLOCK for chunk in transfer.chunks] == [2, 4, 5, 5]
    assert transfer.steps[-2:] == [BLOCK + 6] * 2, "the last two chunks come from one step"

    finish(d, d.add("next turn", prompt + fresh(13)))
    assert d.computed["next turn"] == 20


@pytest.mark.parametrize(("speculative", "checkpoint"), [(0, 0), (0, 1), (3, 1)])
def test_admission_counts_as_many_state_blocks_as_vllm(
    start, state_options, speculative, checkpoint
):
    state_options(
        num_speculative_blocks=speculative,
        num_prefill_checkpoint_blocks=checkpoint,
        prefill_checkpoint_alignment=16,
    )
    d = start("only recurrent")
    [group], [demand] = d.caches[0].kv_cache_groups, d.description.groups
    vllms = MambaManager.max_allocated_blocks_per_request(
        group.manager_config, BLOCK, False, d.config
    )
    assert demand.max_blocks == vllms == 2 + speculative + checkpoint
