"""Configurations with the cache shapes of real models, and only a few of their layers."""

STEP_TOKENS = 512


def _model(model_type, architecture, layers, **settings):
    shape = {"model_type": model_type, "architectures": [architecture], "num_hidden_layers": layers}
    return shape | settings


MODELS = {
    # Llama-3.1-8B.
    "llama": _model(
        "llama",
        "LlamaForCausalLM",
        2,
        hidden_size=4096,
        num_attention_heads=32,
        num_key_value_heads=8,
    ),
    "deepseek-v3": _model("deepseek_v3", "DeepseekV3ForCausalLM", 2),
    "deepseek-v3.2": _model("deepseek_v32", "DeepseekV32ForCausalLM", 2),
    "glm-5": _model("glm_moe_dsa", "GlmMoeDsaForCausalLM", 2),
    "deepseek-v4": _model("deepseek_v4", "DeepseekV4ForCausalLM", 4),
    "deepseek-v4.1": _model(
        "deepseek_v41",
        "DeepseekV41ForCausalLM",
        4,
        **{"hidden_size": 4096, "num_attention_heads": 64, "head_dim": 512, "vocab_size": 1024},
        **{"q_lora_rank": 1024, "o_lora_rank": 1024, "o_groups": 8, "qk_rope_head_dim": 64},
        **{"index_n_heads": 32, "index_head_dim": 128, "index_topk": 512, "sliding_window": 128},
        **{"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 2048},
        **{"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "rms_norm_eps": 1e-6},
        **{"swiglu_limit": 10, "hidden_act": "silu", "n_shared_experts": 1, "norm_topk_prob": True},
        rope_theta=10000,
        rope_parameters={"rope_type": "default", "rope_theta": 10000},
        compress_rope_theta=160000,
        compress_ratios=[0, 2, 2, 1],
        kv_source_layer_ids=[1, 3],
        index_source_layer_ids=[1, 3],
    ),
    "llama-4": _model("llama4_text", "Llama4ForCausalLM", 4, attention_chunk_size=1024),
    "qwen3-next": _model("qwen3_next", "Qwen3NextForCausalLM", 4),
    # Its sliding layers have 16 KV heads, and its global ones 4.
    "gemma-4": _model(
        "gemma4_text",
        "Gemma4ForCausalLM",
        6,
        hidden_size=5376,
        num_attention_heads=32,
        num_key_value_heads=16,
        num_global_key_value_heads=4,
        attention_k_eq_v=True,
        sliding_window=1024,
        hidden_size_per_layer_input=0,
    ),
    "step5": _model(
        "step5", "Step5ForCausalLM", 4, max_seq_len=8192, sparse_config={"enabled": True}
    ),
}
