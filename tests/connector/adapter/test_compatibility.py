"""What is refused at start-up, and what keeps two engines apart."""

import operator
from types import SimpleNamespace

import pytest

from kvrelay_core.errors import SetupError
from kvrelay_core.topology import mismatch
from tests.connector.families import BLOCK, WINDOW
from tests.engines.processes import free_port

pytestmark = [pytest.mark.slow, pytest.mark.every_release]

LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 16 * BLOCK}


def setting(path, value):
    owner, name = path.rsplit(".", 1)
    return lambda config: setattr(operator.attrgetter(owner)(config), name, value)


def first_layer(name, value):
    def edit(config):
        setattr(
            config.compilation_config.static_forward_context["model.layers.0.attn"], name, value
        )

    return edit


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("device_config.device_type", "tpu", "KV caches on tpu devices"),
        ("parallel_config.prefill_context_parallel_size", 2, "prefill context parallelism"),
        ("cache_config.use_replayssm", True, "--use-replayssm"),
        ("model_config.enable_sleep_mode", True, "sleep mode"),
        ("aux_output_config.enable_return_routed_experts", True, "--enable-return-routed-experts"),
        ("kv_transfer_config.enable_kv_checksum", True, "enable_kv_checksum"),
        ("kv_transfer_config.kv_load_failure_policy", "fail", "kv_load_failure_policy"),
    ],
)
def test_a_setting_that_would_be_served_wrongly_is_refused_by_name(start, path, value, named):
    with pytest.raises(SetupError, match=f"kvrelay does not support .*{named}"):
        start(edit=setting(path, value))


@pytest.mark.parametrize(
    ("family", "named"),
    [("sinks", "KV caches of kind SinkFullAttention"), ("int8", "--kv-cache-dtype")],
)
def test_a_cache_that_would_be_served_wrongly_is_refused_by_name(start, family, named):
    with pytest.raises(SetupError, match=f"kvrelay does not support {named}"):
        start(family)


@pytest.mark.parametrize(
    ("backend", "simple"), [("native", "0"), ("native", "1"), ("lmcache", "0")]
)
def test_a_kv_offloading_size_that_no_sidecar_has_replaced_is_refused_by_name(
    engine_env, monkeypatch, backend, simple
):
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from tests.connector.stepped import make_config

    monkeypatch.setenv("VLLM_USE_SIMPLE_KV_OFFLOAD", simple)
    config = make_config()
    config.cache_config.kv_offloading_size, config.cache_config.kv_offloading_backend = 1, backend
    config._post_init_kv_transfer_config()
    with pytest.raises(SetupError, match="with --kv-offloading-size, vLLM replaces"):
        KVConnectorFactory.get_connector_class(config.kv_transfer_config)


def test_the_fingerprint_names_what_differs(start, tmp_path):
    import torch

    (tmp_path / "model.safetensors").write_bytes(b"other weights")

    def differences(edit, base=lambda config: None):
        ours = start(edit=base).description.fingerprint
        theirs = start(edit=lambda config: (base(config), edit(config))).description.fingerprint
        return {name for name, _ in set(ours.items()) ^ set(theirs.items())}

    long_rope = setting("model_config.hf_text_config.rope_parameters", LONG_ROPE)
    longer = setting("model_config.max_model_len", 17 * BLOCK)
    assert differences(setting("model_config.model", str(tmp_path))) == {"weights"}
    assert differences(setting("model_config.dtype", torch.float64)) == {"dtype"}
    assert differences(setting("cache_config.cache_dtype", "fp8")) == {"kv_cache_dtype"}
    assert differences(first_layer("_k_scale", torch.tensor(0.5))) == {"kv_scales"}
    assert differences(first_layer("isa", "amx")) == {"packing"}
    assert differences(long_rope) == {"model_config"}
    assert differences(longer) == set()
    assert differences(longer, base=long_rope) == {"long_rope"}


def test_a_plain_model_has_only_the_fields_that_every_release_of_the_connector_knows(start):
    assert sorted(start(speculation="ngram").description.fingerprint) == [
        *("attention_backend", "block_shape", "block_size", "dtype", "kv_cache_dtype", "layers"),
        *("layout", "long_rope", "model_config", "packing", "quantization"),
        *("tensor_parallel_size", "weights"),
    ]


def test_media_settings_are_in_the_fingerprint_and_how_items_are_hashed_is_not(start, monkeypatch):
    from vllm.config import ModelConfig, MultiModalConfig

    from kvrelay_connector.adapter.fingerprint import fingerprint
    from kvrelay_connector.adapter.media import media_hashing
    from tests.connector.stepped import toy

    def described(**settings):
        config, [caches], _, allocate = toy(caching=False)
        config.model_config.multimodal_config = MultiModalConfig(**settings)
        with monkeypatch.context() as patch:
            patch.setattr(ModelConfig, "supports_multimodal_inputs", True)
            return fingerprint(config, caches, allocate(caches))["media"], media_hashing(config)

    settings, hashing = described()
    assert described(mm_processor_kwargs={"max_pixels": 4096})[0] != settings
    assert described(mm_hasher_algorithm="sha256") == (
        settings,
        hashing.replace("blake3", "sha256"),
    )
    assert described(mm_processor_cache_gb=0) == (settings, "") != (settings, hashing)
    assert start().description.media_hashing == ""


def test_scales_are_compared_over_all_pipeline_stages(start):
    import torch

    def scaled(config):
        layer = config.compilation_config.static_forward_context["model.layers.1.attn"]
        layer._k_scale = torch.tensor(0.5)

    p = start("fp8", stages=2, edit=scaled).description
    assert mismatch(p, start("fp8", edit=scaled).description) == ""
    assert mismatch(p, start("fp8").description).startswith("kv_scales differs")


def test_a_draft_model_must_be_on_both_sides(start):
    why = mismatch(start().description, start(speculation="draft_model").description)
    assert why.startswith("draft_model differs: None for prefill, draft_model ")


@pytest.mark.parametrize(
    ("name", "marked", "hooked"),
    [
        ("model.layers.1.attn", False, True),
        ("model.layers.1.attn", True, False),
        ("mtp.layers.0.self_attn.attn", False, False),
        ("model.layers.61.self_attn.attn", False, False),
    ],
)
def test_a_draft_layer_is_known_by_vllms_mark_or_else_by_its_name(start, name, marked, hooked):
    from kvrelay_connector.adapter.layers import runs_once

    config = start(speculation="draft_model").config
    config.compilation_config.static_forward_context[name] = SimpleNamespace(is_draft_layer=marked)
    assert runs_once(config, name) == hooked


def test_an_engine_that_fills_a_drafts_cache_without_drafting_pairs_with_one_that_drafts(
    start, monkeypatch
):
    def fill_only(config):
        config.speculative_config.prefill_context_kv_only = True
        monkeypatch.setattr(type(config), "num_lookahead_tokens", 0)

    d = start(speculation="draft_model")
    p = start(speculation="draft_model", edit=fill_only)
    assert mismatch(p.description, d.description) == ""
    assert list(p.workers[0].connector._layers._own) == [f"model.layers.{n}.attn" for n in (0, 1)]


def test_admission_is_told_what_each_group_takes(start):
    def demands(family):
        return sorted((g.block_size, g.max_blocks) for g in start(family).description.groups)

    assert demands("full") == []
    assert demands("window") == [(BLOCK, 0), (BLOCK, WINDOW // BLOCK + 2 + 1)]
    assert demands("recurrent") == [(BLOCK, 0), (BLOCK, 2)]
    assert demands("ring") == [(8, 1), (BLOCK, 0)]


def test_a_data_parallel_rank_listens_past_the_ports_of_those_before_it(start):
    port = free_port()

    def edit(config):
        config.parallel_config.data_parallel_rank_local = 3
        config.kv_transfer_config.kv_connector_extra_config = {"kv_listen": f"127.0.0.1:{port - 3}"}

    [rank] = start(edit=edit).description.ranks
    assert (rank.dp, rank.address) == (3, f"127.0.0.1:{port}")


def test_releases_that_ask_are_told_that_nixl_registers_the_cache(engine_env):
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    from kvrelay_connector.adapter.vllm_versions import RELEASE
    from kvrelay_connector.connector import KvRelayConnector

    def access(transport):
        config = SimpleNamespace(kv_connector_extra_config={"transport": transport})
        return KvRelayConnector.kv_cache_access(config)

    asks = hasattr(KVConnectorBase_V1, "kv_cache_access")
    assert asks == (RELEASE >= (0, 34))
    assert not asks or (access("nixl").REGISTERS in access("nixl") and not access("tcp"))


@pytest.mark.parametrize("version", ["0.31.2", "0.1.dev7+g1234", "dev"])
def test_an_older_release_of_vllm_is_refused(engine_env, version):
    from kvrelay_connector.adapter.vllm_versions import release_of

    assert release_of("0.35.1.dev3+g1234.cu130") == (0, 35)
    with pytest.raises(SetupError, match=f"needs vLLM 0.32 or later, and this is {version[:5]}"):
        release_of(version)


def test_an_adapter_is_known_by_its_weights_and_not_its_name(engine_env, tmp_path):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.v1.request import Request

    from kvrelay_connector.adapter.requests import prompt_of

    def prompt_with(folder, weights):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "adapter_model.safetensors").write_bytes(weights)
        adapter = LoRARequest("adapter", 1, str(tmp_path / folder))
        return prompt_of(Request("r", [7], SamplingParams(), None, lora_request=adapter))

    assert prompt_with("here", b"1") == prompt_with("there", b"1") != prompt_with("newer", b"2")
