"""Expert layers whose weights may be in another process. Engines and workers both use them."""

import functools
from typing import Any, TypeVar

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from kvrelay_core.errors import SetupError

META = torch.device("meta")


class PooledExperts(RoutedExperts):  # type: ignore[misc]
    """vLLM's expert layer, built on a chosen device.

    On the meta device it takes no memory, yet has every parameter that the model's loader may look
    for.
    """

    def __init__(self, device: torch.device, *args: Any, **kwargs: Any) -> None:
        with device:
            super().__init__(*args, **kwargs)
        if getattr(self.quant_method, "uses_meta_device", False):
            raise SetupError("experts cannot be quantized as they load: use a quantized checkpoint")

    @functools.wraps(RoutedExperts.weight_loader)
    def weight_loader(self, param: nn.Parameter, *args: Any, **kwargs: Any) -> Any:
        return True if param.is_meta else super().weight_loader(param, *args, **kwargs)


L = TypeVar("L", bound=PooledExperts)


def expert_layers(model: nn.Module, kind: type[L]) -> dict[str, L]:
    """The model's expert layers by name, in the model's order. All must be of class `kind`.

    vLLM's plug-in interface replaces only its standard layer. A model that subclasses that layer
    would silently keep those experts in the engine, so it is refused.
    """
    found = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    name = type(model).__name__
    if not found:
        raise SetupError(f"{name} has no layer of routed experts, so there is nothing for a pool")
    if local := [layer for layer in found if not isinstance(layer, kind)]:
        raise SetupError(
            f"{len(local)} of {name}'s {len(found)} expert layers would stay local: "
            f"{local[0].layer_name} is a {type(local[0]).__name__}, not vLLM's standard layer"
        )
    return {layer.layer_name: layer for layer in found if isinstance(layer, kind)}
