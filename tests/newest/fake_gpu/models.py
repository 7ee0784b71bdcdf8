"""Configurations with the cache shapes of real models, and only a few of their layers."""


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
