"""The models that tests serve, and the settings under which vLLM runs on a small CPU."""

import hashlib
import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.engines import tokenizer
from tests.engines.builds import CPU_BUILD, ON_GPU

ENGINE_ENV = {
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    # In a shared cache, each release would keep replacing what the other knows of a model.
    "VLLM_CACHE_ROOT": str(Path(sys.prefix) / "share/kvrelay-tests/vllm-cache"),
}
if CPU_BUILD:
    ENGINE_ENV |= {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        # The scheduler and the worker share a process, which starts a third sooner.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
if ON_GPU:
    ENGINE_ENV |= {
        # Triton would round float32 products to TF32, which moves log-probabilities by more than
        # the tests allow.
        "TRITON_F32_DEFAULT": "ieee",
        # FlashInfer may take minutes to build its sampler.
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "NCCL_SOCKET_IFNAME": "lo",
    }

# The CPU's RoPE kernel mixes up tokens if heads have an axis of their own, as in MLA and LFM2.
# Plain vLLM's answers then depend on the batch, and there is nothing to be equal to.
_NO_ROPE_KERNEL = json.dumps({"custom_ops": ["all", "-rotary_embedding"]})
TORCH_ROPE = ["--compilation-config", _NO_ROPE_KERNEL] if CPU_BUILD else []

BLOCK = 128
TINY_CHUNK = 256
TINY_LAYERS = 4
TINY_VOCABULARY = 4096
WINDOW = LOCAL_CHUNK = 256
TOP_K = 128

_TINY = {
    "vocab_size": TINY_VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": TINY_LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    # With the default of 0.02 the model repeats one token whatever its KV cache holds.
    "initializer_range": 0.2,
}

_SMOLLM_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "initializer_range": 1 / 24,
}

_LLAMA_8B_SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "dtype": "bfloat16",
}

GRANITE_LAYERS = 24
_GRANITE_SHAPE = {
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": GRANITE_LAYERS,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}

# What sets each tiny model apart: its type in transformers, and its own settings.
FAMILIES = {
    "llama": ("llama", {}),
    "mla": (
        "deepseek_v2",
        # The CPU kernel is built for this latent size.
        {
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "qk_nope_head_dim": 64,
            "v_head_dim": 64,
            "q_lora_rank": None,
            "num_key_value_heads": 4,
            "first_k_dense_replace": TINY_LAYERS,
        },
    ),
    "window": (
        "gemma3_text",
        {
            "head_dim": 32,
            "sliding_window": WINDOW,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
    ),
    "recurrent": (
        "lfm2",
        {
            "layer_types": ["conv", "full_attention"] * 2,
            "conv_dim": 128,
            "block_dim": 128,
            "block_ff_dim": 256,
        },
    ),
    "moe": (
        "qwen3_moe",
        {"head_dim": 32, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    ),
}
FAMILIES["shared-experts"] = (
    "deepseek_v2",
    FAMILIES["mla"][1]
    | {
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "n_group": 1,
        "topk_group": 1,
    },
)
FAMILIES["mtp"] = (
    "deepseek_v3",
    FAMILIES["shared-experts"][1]
    | {"initializer_range": 0.1, "num_nextn_predict_layers": 1, "topk_method": "noaux_tc"},
)
FAMILIES["gated-delta"] = (
    "qwen3_next",
    FAMILIES["moe"][1]
    | {
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "shared_expert_intermediate_size": 128,
    },
)
FAMILIES["gated-delta-mtp"] = (
    "qwen3_next",
    FAMILIES["gated-delta"][1] | {"num_nextn_predict_layers": 1},
)
FAMILIES["three-mtp-modules"] = (
    "deepseek_v3",
    FAMILIES["mtp"][1] | {"num_nextn_predict_layers": 3},
)
FAMILIES["sparse"] = (
    "deepseek_v32",
    FAMILIES["shared-experts"][1]
    | {"initializer_range": 0.1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    | {"q_lora_rank": 64, "index_topk": TOP_K, "index_n_heads": 8, "index_head_dim": 128},
)
FAMILIES["chunked"] = (
    "llama4_text",
    {
        "head_dim": 32,
        "intermediate_size_mlp": 256,
        "num_local_experts": 2,
        "attention_chunk_size": LOCAL_CHUNK,
    },
)
_VISION = {"model_type": "clip_vision_model", "image_size": 112, "patch_size": 8}
_VISION |= {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
_VISION |= {"num_attention_heads": 2}


def few_graphs(chunk):
    """A whole chunk of a prompt gets a piecewise CUDA graph, and a batch of decodes a full one."""
    sizes = {
        "prefill_cudagraph_capture_token_sizes": [16, chunk],
        "decode_cudagraph_capture_request_sizes": [1, 8],
    }
    return ["--compilation-config", json.dumps(sizes)]


# Only in float32 can answers be held to plain vLLM's within 0.001, and FlashAttention has none.
# With a cache of fixed size an engine measures no memory, so all can start at once. vLLM still
# wants its share of the GPU to be free, so that is small.
_SHARING_A_GPU = ["--attention-backend", "TRITON_ATTN"]
_SHARING_A_GPU += ["--kv-cache-memory-bytes", 1 << 30, "--gpu-memory-utilization", 0.05]


def engine_args(chunk, blocks=None, max_len=4096):
    args = [*few_graphs(chunk), *_SHARING_A_GPU] if ON_GPU else ["--enforce-eager"]
    args += ["--dtype", "float32", "--max-model-len", max_len]
    args += ["--max-num-batched-tokens", chunk, "--max-num-seqs", 64]
    if not CPU_BUILD:
        args += ["--block-size", BLOCK]  # The CPU build's default, so that all count alike.
    return [*args, "--num-gpu-blocks-override", blocks] if blocks else args


def tiny_args(name="tiny", blocks=512, max_len=4096, chunk=TINY_CHUNK):
    return [*engine_args(chunk, blocks, max_len), "--served-model-name", name]


def tiny_model(family="llama", **settings):
    """The path of a four-layer random model."""
    model_type, own_settings = FAMILIES[family]
    return _generated(f"tiny-{family}", model_type, _TINY | own_settings | settings)


def tiny_vision_model():
    """The tiny Llama behind an encoder that makes 196 tokens of each image."""
    return _generated("tiny-llava", "llava", {"text_config": _TINY, "vision_config": _VISION})


def eagle3_draft():
    """A random EAGLE-3 head for the tiny Llama."""
    settings = {"num_hidden_layers": 1, "eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
    return _generated("tiny-eagle3", "eagle3", _TINY | settings)


def smollm_shaped(layers=30):
    """The path of a model with random weights, which with 30 layers is as slow as SmolLM2-135M."""
    return _generated("random-smollm", "llama", _SMOLLM_SHAPE | {"num_hidden_layers": layers})


def granite_shaped():
    """The same for granite-3.1-1b-a400m, a mixture of experts."""
    return _generated("random-granite", "granitemoe", _GRANITE_SHAPE)


def llama_8b_shaped():
    """The path of a model with no weights, for vLLM's `--load-format dummy`."""
    return _generated("weightless-llama-8b", "weightless", _LLAMA_8B_SHAPE)


def hub_model(name):
    """The name of a trained model, once it is downloaded. Mark a test that calls this `trained`."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"it needs the trained weights of {name}: {error}")
    return name


def write_adapter(folder, seed=0):
    """A random LoRA adapter for the tiny model, which changes every layer's keys and values."""
    rng, rank, weights = np.random.default_rng(seed), 8, {}
    for layer, module in itertools.product(range(TINY_LAYERS), ("k_proj", "v_proj")):
        name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
        weights[f"{name}.lora_A.weight"] = rng.normal(0, 0.2, (rank, 128)).astype(np.float32)
        weights[f"{name}.lora_B.weight"] = rng.normal(0, 0.2, (64, rank)).astype(np.float32)
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": ["k_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def _generated(name, model_type, settings):
    """A model is built on first use, and again if its recipe changes."""
    recipe = json.dumps([model_type, settings])
    digest = hashlib.sha256(recipe.encode() + Path(tokenizer.__file__).read_bytes()).hexdigest()
    path = Path(sys.prefix) / "share" / "kvrelay-tests" / f"{name}-{digest[:8]}"
    if not path.exists():
        # In another process, which spares this one the memory and the threads of torch.
        command = [sys.executable, "-m", "tests.engines.weights", path, recipe]
        subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    return str(path)
