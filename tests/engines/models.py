"""The models that tests serve, and the settings under which vLLM runs on a small CPU."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

ENGINE_ENV = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    # The scheduler and the worker share a process, which starts a third sooner.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}

BLOCK = 128
TINY_CHUNK = 256
TINY_LAYERS = 4


def engine_args(chunk, blocks=None, max_len=4096):
    args = ["--enforce-eager", "--dtype", "float32", "--max-model-len", max_len]
    args += ["--max-num-batched-tokens", chunk, "--max-num-seqs", 64]
    return [*args, "--num-gpu-blocks-override", blocks] if blocks else args


def tiny_args(name="tiny", blocks=512, max_len=4096, chunk=TINY_CHUNK):
    return [*engine_args(chunk, blocks, max_len), "--served-model-name", name]


def tiny_model():
    """The path of a four-layer random Llama with SmolLM2's tokenizer, built on first use."""
    path = Path(sys.prefix) / "share" / "kvrelay-tests" / "tiny-llama"
    if not path.exists():
        subprocess.run([sys.executable, __file__, path], check=True)
    return str(path)


def write_adapter(folder):
    """A random LoRA adapter for the tiny model, which changes every layer's keys and values."""
    rng, rank, weights = np.random.default_rng(0), 8, {}
    for layer, module in itertools.product(range(TINY_LAYERS), ("k_proj", "v_proj")):
        name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
        weights[f"{name}.lora_A.weight"] = rng.normal(0, 0.2, (rank, 128)).astype(np.float32)
        weights[f"{name}.lora_B.weight"] = rng.normal(0, 0.2, (64, rank)).astype(np.float32)
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": ["k_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def _build(path):
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=TINY_LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=4096,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        # With the default of 0.02 the model repeats one token whatever its KV cache holds.
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=path.parent))
    LlamaForCausalLM(config).save_pretrained(draft)
    tokenizer.save_pretrained(draft)
    draft.rename(path)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    _build(Path(sys.argv[1]))
