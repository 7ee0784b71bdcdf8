"""One prefill and three decode instances, with parsers for reasoning and tools.

`decode-1` runs its worker in a process of its own, as on a GPU. `decode-short` has a short context.
"""

import contextlib
import json
import shutil

import pytest

from tests.engines import sabotage
from tests.engines.fleet import Engine, Fleet
from tests.engines.models import TINY_VOCABULARY, tiny_args, tiny_model

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
PARSERS = [
    "--reasoning-parser",
    "qwen3",
    "--enable-auto-tool-choice",
    "--tool-call-parser",
    "hermes",
]
ENV = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}


def write_reasoning_model(folder):
    """The tiny model, whose last words have become the tags that the parsers look for."""
    shutil.copytree(tiny_model(), folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, first = tokenizer["model"]["vocab"], TINY_VOCABULARY - len(TAGS)
    for word in [word for word, token in vocabulary.items() if token >= first]:
        token = vocabulary.pop(word)
        vocabulary[tag := TAGS[token - first]] = token
        added = tokenizer["added_tokens"]
        added.append(added[0] | {"id": token, "content": tag, "special": False})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with (folder / "chat_template.jinja").open("a") as template:
        template.write("<think>{% if enable_thinking is false %}</think>{% endif %}")
    return folder


@pytest.fixture(scope="package")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    model, args = write_reasoning_model(folder / "model"), [*tiny_args(), *PARSERS]
    own = {
        "prefill-0": [],
        "decode-0": [],
        "decode-1": ["--distributed-executor-backend", "mp"],
        "decode-short": ["--max-model-len", 1000],
    }
    with (
        contextlib.closing(Engine(folder / "plain.log", model, args, ENV)) as plain,
        contextlib.closing(Fleet(folder, ENV)) as fleet,
    ):
        for name, more in own.items():
            env = sabotage.engine_env(folder, name)
            if name == "decode-1":
                env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
            fleet.serve(name, model, [*args, *sabotage.ENGINE_ARGS, *more], env=env, proxied=False)
        fleet.wait_ready()
        plain.wait_ready()
        yield fleet, plain


@pytest.fixture
def fleet(running):
    yield running[0]
    running[0].assert_clean()


@pytest.fixture
def plain(running):
    return running[1]
