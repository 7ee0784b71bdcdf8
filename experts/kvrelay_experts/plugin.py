"""The `vllm.general_plugins` entry point, which vLLM runs wherever kvrelay is installed."""

import os

from kvrelay_core.experts_config import LOAD_FORMAT, VARIABLE


def register() -> None:
    """Register the load format that leaves out the experts, if this engine has opted in."""
    if VARIABLE in os.environ:
        from kvrelay_experts.attention.loader import AttentionLoader

        # isort: split
        from vllm.model_executor.model_loader import register_model_loader

        register_model_loader(LOAD_FORMAT)(AttentionLoader)
