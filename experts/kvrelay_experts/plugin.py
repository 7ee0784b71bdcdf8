"""The `vllm.general_plugins` entry point, which every vLLM process beside kvrelay runs."""

import os

from kvrelay_core.experts_config import LOAD_FORMAT, VARIABLE


def register() -> None:
    """Offer the load format that leaves the experts out, to an engine that has opted in."""
    if VARIABLE in os.environ:
        from kvrelay_experts.attention.loader import AttentionLoader

        # isort: split
        from vllm.model_executor.model_loader import register_model_loader

        register_model_loader(LOAD_FORMAT)(AttentionLoader)
