"""Every place where vLLM treats a connector by its name, its role or a request's parameters.

kvrelay has a name that vLLM does not know, declares the role `kv_producer` on every engine, and
sends no `do_remote_*` parameter. So wherever vLLM protects its own connectors, kvrelay must either
give plain vLLM's answer anyway or refuse the feature in `adapter/compatibility.py`.
"""

import importlib.util
from pathlib import Path

import pytest

from tests.connector.special_cases import special_cases

pytestmark = [pytest.mark.slow, pytest.mark.every_release]

# Under each verdict are its places, with the most mentions that a tested release has there.
JUDGED = {
    "kvrelay refuses --enable-return-routed-experts.": {
        "config/vllm.py:_verify_aux_output_compatibility": 6,
        "distributed/aux_output_connector/connector.py:_cpu_tier_tokens": 3,
    },
    "kvrelay refuses enable_kv_checksum, which would check none of its transfers.": {
        "distributed/kv_transfer/kv_checksum/scheduler.py:add_recv": 2,
        "distributed/kv_transfer/kv_checksum/scheduler.py:on_scheduled": 1,
    },
    "The sidecar turns --kv-offloading-size into a sibling connector, or kvrelay refuses it.": {
        "config/vllm.py:_post_init_kv_transfer_config": 5,
    },
    "This tunes context parallelism for vLLM's own connectors. Ours pairs equal settings.": {
        "config/vllm.py:adjust_dcp_kv_cache_interleave_size": 4,
        "config/vllm.py:validate_block_size": 2,
    },
    "kvrelay refuses host-resident caches.": {
        "config/vllm.py:_build_hisparse_kv_transfer_config": 13,
        "v1/hisparse/layout.py:create_hisparse_layout": 2,
    },
    "Only a consumer gives up this workspace for prefills, which any of our engines may run.": {
        "model_executor/layers/attention/sparse_mla_attention.py:__init__": 2,
    },
    "These concern host-resident caches, context parallelism with NixlConnector, and the "
    "speculation settings for a prefill engine, with which an engine decodes without drafts.": {
        "config/vllm.py:__post_init__": 9,
    },
    "vLLM itself refuses this model, drafter or fast path with any outside connector.": {
        "models/hy_v4/common/dfly_speculator.py:__init__": 4,
        "models/kimi_k3/amd/specialized_decode/runtime/__init__.py:unsupported": 5,
        "models/minimax_m3/nvidia/specialized_decode/__init__.py:<module>": 1,
        "models/minimax_m3/nvidia/specialized_decode/__init__.py:unsupported": 1,
        "models/step5/amd/checks.py:verify_kv_transfer_compatibility": 6,
        "models/step5/nvidia/model.py:_verify_step5_dsa_kv_transfer_compatibility": 7,
    },
    "kvrelay overrides this default, or gets the same effect: see adapter/kv_role.py.": {
        "distributed/kv_transfer/kv_connector/v1/base.py:has_unordered_loads": 1,
        "distributed/kv_transfer/kv_connector/v1/base.py:may_load_async": 1,
        "distributed/kv_transfer/kv_connector/v1/base.py:requires_kv_delivery": 1,
        "v1/core/sched/scheduler.py:__init__": 1,
    },
    "This lets a consumer do without a prompt's media. Each of kvrelay's legs has all of it.": {
        "config/vllm.py:_resolve_mm_embedding_inputs": 1,
        "distributed/kv_transfer/kv_connector/utils.py:get_transferred_mrope_position_delta": 1,
        "entrypoints/scale_out/token_in_token_out/protocol.py"
        ":_require_transfer_for_metadata_only": 1,
        "entrypoints/scale_out/token_in_token_out/serving.py:build_engine_input": 1,
        "v1/engine/core.py:_make_ready_response": 2,
        "v1/worker/gpu/kv_connector.py:__init__": 1,
    },
    "This takes token ids from kv_transfer_params, and the gateway drops a client's.": {
        "renderers/online_renderer.py:<module>": 4,
        "renderers/online_renderer.py:_has_prompt_token_id_reuse_connector": 3,
    },
    "The gateway takes the thinking budget out of a prefill leg.": {
        "entrypoints/anthropic/protocol.py:validate_thinking_budget": 1,
    },
    "This frees the source's blocks after a rejection, which kvrelay's control plane does.": {
        "entrypoints/generate/base/serving.py:_with_kv_transfer_rejection_cleanup": 1,
    },
    "This corrects the cached tokens in `usage`, which kvrelay does when a load begins.": {
        "v1/core/sched/scheduler.py:update_from_output": 1,
        "v1/engine/output_processor.py:from_new_request": 1,
    },
    "This offers a producer a recurrent state to store, and by default it declines.": {
        "v1/core/sched/scheduler.py:_connector_finished": 1,
    },
    "This picks a layout of recurrent state for NIXL. kvrelay's fingerprint covers either.": {
        "platforms/cpu.py:check_and_update_config": 4,
    },
    "Only a warning or the gauge vllm:num_requests_kv_fetch_by_stage depends on this.": {
        "config/vllm.py:_verify_prefill_hold": 2,
        "v1/core/sched/scheduler.py:add_request": 1,
        "v1/metrics/loggers.py:__init__": 1,
    },
    "This holds for every KV connector, or names a connector of another kind.": {
        "transformers_utils/configs/nemotron3_5_transcribe.py:resolve_audio_config": 1,
        "v1/executor/ray_executor.py:_execute_dag": 1,
        "v1/executor/ray_executor.py:_init_executor": 1,
    },
}


def test_each_special_case_in_the_installed_vllm_has_been_judged():
    judged = {place: count for places in JUDGED.values() for place, count in places.items()}
    found = special_cases(Path(importlib.util.find_spec("vllm").origin).parent)
    assert "config/vllm.py:__post_init__" in found
    new = sorted(place for place, count in found.items() if count > judged.get(place, 0))
    assert not new, "\n".join(["Decide what each means for kvrelay, and add it to JUDGED:", *new])


@pytest.mark.parametrize(
    "condition",
    [
        "config.has_connector(name)",
        "name == 'NovelConnector'",
        "config.kv_connector not in KNOWN",
        "config.is_kv_consumer",
        "config.kv_role == role",
        "params.get('do_remote_prefill')",
    ],
)
def test_each_way_of_singling_out_a_connector_is_found(tmp_path, condition):
    source = f"def verify():\n    assert config.kv_connector is not None\n    assert {condition}\n"
    (tmp_path / "novel.py").write_text(source)
    assert special_cases(tmp_path) == {"novel.py:verify": 1}
