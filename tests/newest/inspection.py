"""Lets a test look inside a real engine, and have it leave a part of a transfer behind.

An engine that is started with `ENGINE_ARGS` and `engine_env` imports this module in its workers.
"""

import contextlib
import os
import re
from pathlib import Path

import numpy as np

from tests.engines import miswiring

ENGINE_ARGS = ["--worker-extension-cls", f"{__name__}.Extension"]
MEDIA_IDENTITY = "media identity"
_FOLDER = "KVRELAY_TEST_INSPECTION"


def engine_env(folder):
    folder.mkdir(exist_ok=True)
    return {_FOLDER: str(folder), "PYTHONPATH": miswiring.engine_env(folder)["PYTHONPATH"]}


@contextlib.contextmanager
def leaving_behind(folder, part):
    """A pull leaves zeros in the layers whose names match `part`. With `MEDIA_IDENTITY`, a prompt's
    digest ignores its images instead."""
    switch = folder / "left-behind"
    switch.write_text(part)
    try:
        yield
    finally:
        switch.unlink()


def draft_kv(folder, tokens):
    """By draft layer, what it had cached of the latest request's first tokens when it last ran."""
    return {path.stem: np.load(path)[:tokens] for path in folder.glob("*.npy")}


def encoder_runs(folder):
    log = folder / "encoder-runs"
    return log.stat().st_size if log.exists() else 0


class Extension:
    """What vLLM mixes into its worker. Only the import matters."""


def _install(folder):
    from kvrelay_connector.state.prompt import Prompt
    from kvrelay_connector.transport import reader

    switch, read, of = folder / "left-behind", reader.KvReader.read, Prompt.of

    def read_but_for_some(self, fetch):
        delivery = read(self, fetch)
        for layer in self._cache.locate(fetch.target) if switch.exists() else ():
            if re.search(switch.read_text(), self._cache.description.layers[layer.layer].name):
                self._memory.write(layer, reader._zero, fetch.check)
        return delivery

    def perhaps_without_media(tokens, media, **identity):
        is_ignored = switch.exists() and switch.read_text() == MEDIA_IDENTITY
        return of(tokens, media=[] if is_ignored else media, **identity)

    reader.KvReader.read, Prompt.of = read_but_for_some, perhaps_without_media
    _watch_modules(folder)


def _watch_modules(folder):
    import torch
    from vllm.forward_context import get_forward_context

    def after(module, *_):
        if type(module).__name__.endswith("VisionModel"):
            with (folder / "encoder-runs").open("a") as log:
                log.write(".")
        elif getattr(module, "is_draft_layer", False) and module.kv_cache.numel():
            _save_cached(module, get_forward_context().attn_metadata, folder)

    torch.nn.modules.module.register_module_forward_hook(after)


def _save_cached(layer, batches, folder):
    """The first request's blocks, as a row for each token. The cache is [block, head, token, _],
    or for MLA [block, token, _]."""
    if batch := (batches or {}).get(layer.layer_name):
        tables = getattr(batch, "block_table", None)
        tables = (batch.decode or batch.prefill).block_table if tables is None else tables
        blocks = layer.kv_cache[tables[0].long()]
        by_token = blocks.transpose(1, 2).flatten(2) if blocks.ndim == 4 else blocks
        with (scratch := folder / f"scratch-{os.getpid()}").open("wb") as file:
            np.save(file, by_token.flatten(0, 1).numpy())
        scratch.rename(folder / f"{layer.layer_name}.npy")


if _FOLDER in os.environ:
    _install(Path(os.environ[_FOLDER]))
