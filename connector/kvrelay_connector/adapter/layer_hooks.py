"""Finds out, during a forward pass, which layer is about to be read, and which may be sent.

vLLM calls a connector before and after an ordinary attention layer. Other layers may be *silent*,
such as a recurrent layer, a sparse attention's indexer, or DeepSeek-V4's attention. But a model
runs its layers in order, so a silent one's cache is final once any later layer begins. Whatever no
hook accounts for is sent when the step ends.
"""

import re
from collections.abc import Mapping

import torch
from vllm.config import CompilationMode, VllmConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention

from kvrelay_connector.adapter.layers import runs_once
from kvrelay_connector.worker.publisher import Publisher
from kvrelay_connector.worker.puller import Puller

_NUMBERED = re.compile(r"(\D*)(\d+)")
"""The name of a stack of layers, and a layer's number in it."""


class LayerHooks:
    def __init__(
        self, config: VllmConfig, indices: Mapping[str, int], publisher: Publisher, puller: Puller
    ) -> None:
        """`indices` has each cache's index in the worker's map, by the name of its layer."""
        self._publisher, self._puller = publisher, puller
        self._own = {name: index for name, index in indices.items() if runs_once(config, name)}
        modules = config.compilation_config.static_forward_context
        silent = [it for it in self._own if not isinstance(modules[it], Attention | MLAAttention)]
        self.sees_every_layer = not silent and len(self._own) == len(indices)
        """Whether a step could wait for each layer of a load, before it reads that layer."""
        self._earlier = {
            name: [self._own[other] for other in silent if _precedes(other, name)]
            for name in self._own
        }
        # A compiled model calls no module, and a model of only silent layers has no other hook.
        if config.compilation_config.mode == CompilationMode.NONE:
            for name in silent:
                self._watch(name, modules[name])

    def layer_begins(self, name: str) -> None:
        if earlier := self._earlier.get(name):
            self._publisher.layer_computed(*earlier)
        if (index := self._own.get(name)) is not None:
            self._puller.await_layer(index)

    def layer_ends(self, name: str) -> None:
        if (index := self._own.get(name)) is not None:
            self._publisher.layer_computed(index)

    def _watch(self, name: str, module: object) -> None:
        if isinstance(module, torch.nn.Module):
            module.register_forward_pre_hook(lambda *_: self.layer_begins(name))


def _precedes(name: str, other: str) -> bool:
    first, second = _NUMBERED.match(name), _NUMBERED.match(other)
    return bool(first and second and first[1] == second[1] and int(first[2]) < int(second[2]))
