"""Edits to a random checkpoint, for what transformers' initialisation leaves out."""

import torch


def lengthen_memory(weights):
    """As initialised, a gated delta layer forgets within a few tokens, which hides a lost state."""
    for name, weight in weights.items():
        if name.endswith("A_log"):
            weight.fill_(-4)


def add_mtp_layer(weights, config):
    """Give a DeepSeek checkpoint its draft layer, which is numbered after the model's last."""
    # A random draft is never accepted among thousands of tokens. Among three, it sometimes is.
    head = weights["lm_head.weight"]
    head[:500] = head[503:] = 0
    last, draft = (f"model.layers.{config.num_hidden_layers + n}." for n in (-1, 0))
    size = config.hidden_size
    layer = {name.removeprefix(last): w for name, w in weights.items() if name.startswith(last)}
    layer |= {f"{norm}.weight": torch.ones(size) for norm in ("enorm", "hnorm", "shared_head.norm")}
    layer["eh_proj.weight"] = torch.randn(size, 2 * size) * 0.1
    layer["shared_head.head.weight"] = head
    layer["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    weights |= {draft + name: weight.clone() for name, weight in layer.items()}
