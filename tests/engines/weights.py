"""Writes a model with random weights. `models.py` runs this as a program."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import safetensors.torch
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from tests.engines.tokenizer import make_tokenizer

_IMAGE = "<image>"
_CHAT_WITH_IMAGES = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def build(path, model_type, settings):
    torch.manual_seed(0)
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=path.parent))
    writers = {"llava": _vision_model, "eagle3": _eagle3_head, "weightless": _weightless_llama}
    write = writers.get(model_type)
    write(folder, settings) if write else _language_model(folder, model_type, settings)
    try:
        folder.rename(path)
    except OSError:
        if not path.exists():  # Else another test process has just built it.
            raise
        shutil.rmtree(folder)


def _special_tokens(words):
    return {"bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id}


def _language_model(folder, model_type, settings):
    words = make_tokenizer(settings["vocab_size"])
    config = AutoConfig.for_model(model_type, **settings | _special_tokens(words))
    model = AutoModelForCausalLM.from_config(config)
    # As initialised, a gated delta layer forgets within a few tokens, which hides a lost state.
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):
            weight.fill_(-4)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    if modules := settings.get("num_nextn_predict_layers"):
        weights = safetensors.torch.load_file(folder / "model.safetensors")
        # A random draft is never accepted among thousands of tokens. Among three, it sometimes is.
        head = weights["lm_head.weight"]
        head[:500] = head[503:] = 0
        module = _qwen_mtp if model_type == "qwen3_next" else _deepseek_mtp
        for number in range(modules):
            weights |= module(weights, config, number)
        _save(folder, weights)


def _weightless_llama(folder, settings):
    words = make_tokenizer(settings["vocab_size"])
    settings = settings | _special_tokens(words) | {"architectures": ["LlamaForCausalLM"]}
    AutoConfig.for_model("llama", **settings).save_pretrained(folder)
    words.save_pretrained(folder)


def _deepseek_mtp(weights, config, number):
    """A module is a copy of the model's last layer, numbered on from it."""
    size, layer = config.hidden_size, _last_layer(weights, config)
    layer |= {f"{norm}.weight": torch.ones(size) for norm in ("enorm", "hnorm", "shared_head.norm")}
    layer["eh_proj.weight"] = torch.randn(size, 2 * size) * 0.1
    layer["shared_head.head.weight"] = weights["lm_head.weight"]
    layer["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    return _under(f"model.layers.{config.num_hidden_layers + number}.", layer)


def _qwen_mtp(weights, config, number):
    size, norms = config.hidden_size, ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    module = _under(f"layers.{number}.", _last_layer(weights, config))
    module |= {f"{norm}.weight": torch.zeros(size) for norm in norms}
    return _under("mtp.", module | {"fc.weight": torch.randn(size, 2 * size) * 0.1})


def _eagle3_head(folder, settings):
    """One Llama layer, whose attention reads a token's embedding beside the target's states."""
    config = AutoConfig.for_model("llama", **settings)
    weights, size = AutoModelForCausalLM.from_config(config).state_dict(), config.hidden_size
    layer = _last_layer(weights, config) | {"hidden_norm.weight": torch.ones(size)}
    for name in (f"self_attn.{part}_proj.weight" for part in "qkv"):
        layer[name] = torch.randn(len(layer[name]), 2 * size) * 0.1
    rest = {"fc.weight": torch.randn(size, 3 * size) * 0.1, "norm.weight": torch.ones(size)}
    _save(folder, _under("midlayer.", layer) | rest | {"lm_head.weight": weights["lm_head.weight"]})
    config.architectures = ["LlamaForCausalLMEagle3"]
    config.save_pretrained(folder)


def _vision_model(folder, settings):
    text, vision = settings["text_config"], settings["vision_config"]
    words = make_tokenizer(text["vocab_size"] - 1)
    words.add_special_tokens({"additional_special_tokens": [_IMAGE]})
    side, patch = vision["image_size"], vision["patch_size"]
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**text | _special_tokens(words)),
        vision_config=vision,
        image_token_index=words.convert_tokens_to_ids(_IMAGE),
        image_seq_length=(side // patch) ** 2,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    tower = "vision_tower.", "vision_tower.vision_model."  # The second is in published checkpoints.
    _save(folder, {name.replace(*tower): weight for name, weight in weights.items()})
    crop = {"height": side, "width": side}
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=crop),
        words,
        patch_size=patch,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_CHAT_WITH_IMAGES,
    ).save_pretrained(folder)


def _last_layer(weights, config):
    last = f"model.layers.{config.num_hidden_layers - 1}."
    return {name.removeprefix(last): w for name, w in weights.items() if name.startswith(last)}


def _under(prefix, weights):
    return {prefix + name: weight.clone() for name, weight in weights.items()}


def _save(folder, weights):
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(weights, {"format": "pt"}))


if __name__ == "__main__":
    build(Path(sys.argv[1]), *json.loads(sys.argv[2]))
