"""The models that tests serve, and the settings under which vLLM runs on a small CPU."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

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


def tiny_model():
    """The path of a four-layer random Llama with SmolLM2's tokenizer, built on first use."""
    path = Path(sys.prefix) / "share" / "kvrelay-tests" / "tiny-llama"
    if not path.exists():
        subprocess.run([sys.executable, __file__, path], check=True)
    return str(path)


def _build(path):
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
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
