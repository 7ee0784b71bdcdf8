"""An extension of vLLM's worker that makes each attention layer take long on the device.

A tiny model's kernels finish as soon as they are launched. With this the engine's thread runs far
ahead of the GPU, as it does with a large model, and a layer that is read too early is wrong.
"""

import time

import torch

LAYER_SECONDS = 0.05
_CYCLES_PER_SECOND = 2e9


class SlowAttention:
    def slow_down_attention(self):
        for kernel in self._attention_kernels():
            kernel.forward = _slowed(kernel.forward, self.device)

    def restore_attention(self):
        for kernel in self._attention_kernels():
            del kernel.forward

    def _attention_kernels(self):
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        return [layer.impl for layer in layers if hasattr(layer, "impl")]


def _slowed(forward, device):
    def slow_forward(*args, **kwargs):
        if device.type == "cuda":
            torch.cuda._sleep(int(LAYER_SECONDS * _CYCLES_PER_SECOND))
        else:
            time.sleep(LAYER_SECONDS)
        return forward(*args, **kwargs)

    return slow_forward
