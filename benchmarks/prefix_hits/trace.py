"""Traces in Mooncake's format: a JSON object per line, with an id for each 512-token block."""

import itertools
import json
import os
import random
from dataclasses import dataclass
from pathlib import Path

BLOCK = 512


@dataclass(frozen=True, eq=False)
class Prompt:
    time: float
    tokens: int
    blocks: list
    """Two prompts have the same id here only if they agree up to that block's end."""
    output: int = 340
    """The default is the mean of Mooncake's conversation trace."""


def read(path):
    prompts = []
    for number, line in enumerate(path.read_text().splitlines(), 1):
        try:
            row = json.loads(line)
            fields = row["timestamp"] / 1000, row["input_length"], row["hash_ids"]
            prompts.append(Prompt(*fields, max(1, row.get("output_length", Prompt.output))))
        except (ValueError, KeyError, TypeError) as error:
            needs = "timestamp, input_length and hash_ids"
            raise ValueError(f"{path}, line {number}: not an object with {needs}") from error
        if len(prompts[-1].blocks) != -(-prompts[-1].tokens // BLOCK):
            raise ValueError(f"{path}, line {number}: hash_ids needs one id per {BLOCK} tokens")
    return sorted(prompts, key=lambda prompt: prompt.time)


def synthesize(seconds=3600, tokens_per_second=40_000, seed=0):
    """Chats that start at random under one system prompt, each turn adding to the last."""
    rng, ids, prompts = random.Random(seed), itertools.count(1), []
    while sum(prompt.tokens for prompt in prompts) < seconds * tokens_per_second:
        for _ in range(20):
            time, blocks = rng.uniform(0, seconds), [0]
            tokens = BLOCK + 1 + min(int(rng.lognormvariate(8.7, 1.0)), 100_000)
            while time < seconds:
                blocks += itertools.islice(ids, -(-tokens // BLOCK) - len(blocks))
                prompts.append(Prompt(time, tokens, blocks))
                if rng.random() < 0.65:
                    break
                blocks = blocks[: tokens // BLOCK]
                time, tokens = time + rng.expovariate(1 / 150), tokens + rng.randint(200, 1500)
    return sorted(prompts, key=lambda prompt: prompt.time)


def load():
    """The name and the prompts of the trace in KVRELAY_BENCH_TRACE, or else of a synthetic one."""
    if path := os.environ.get("KVRELAY_BENCH_TRACE"):
        return Path(path).name, read(Path(path))
    return "a synthetic trace", synthesize()
