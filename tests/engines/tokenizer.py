"""A tokenizer and a chat template that are made on the spot, so that no test needs a model hub."""

import itertools
import json
from pathlib import Path

WORDS = ["river", "stone", "light", "paper", "north", "green", "window", "music", "garden", "bread"]
"""After a space, each of these is one token."""

_ROOT = Path(__file__).parents[2]
_ENGLISH = [_ROOT / "scripts/demo_story.txt", _ROOT / "LICENSE"]
_PAD, _START, _END = _SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_tokenizer(size):
    """Byte-level BPE with `size` tokens. It learns what it can from some English, and invented
    words fill the rest of the vocabulary, so that a random model's output reads as text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    learner = Tokenizer(models.BPE(ignore_merges=True))
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    learner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=_SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [*(path.read_text("utf-8") for path in _ENGLISH), *(f" {word}" for word in WORDS)]
    learner.train_from_iterator(texts, trainer)

    saved = json.loads(learner.to_str())
    vocabulary = saved["model"]["vocab"]
    syllables = map("".join, itertools.product("bdfgklmnprstvz", "aeiou"))
    for word in map("".join, itertools.product(syllables, repeat=3)):
        if len(vocabulary) == size:
            break
        vocabulary.setdefault(f"Ġ{word}", len(vocabulary))  # Byte-level BPE spells a space Ġ.
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(saved)),
        bos_token=_START,
        eos_token=_END,
        pad_token=_PAD,
        chat_template=_CHAT_TEMPLATE,
    )
