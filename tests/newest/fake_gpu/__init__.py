"""vLLM's real CUDA platform on a GPU that is not there.

Its configuration, models, choice of attention backend and cache planner run as on the named GPU.
No kernel runs: weights are on the meta device, and the KV cache is a few blocks of host memory.
"""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor


class FakeGpu:
    """A process of its own, since vLLM picks its platform once. Its methods are `probes.py`'s."""

    def __init__(self, name, folder):
        context = multiprocessing.get_context("spawn")
        self._process = ProcessPoolExecutor(
            1, context, _call, ("hardware", "install", name, folder)
        )

    def __getattr__(self, probe):
        return lambda *a, **k: self._process.submit(_call, "probes", probe, *a, **k).result()

    def close(self):
        self._process.shutdown()


def _call(module, function, /, *args, **kwargs):
    try:
        return getattr(importlib.import_module(f"{__name__}.{module}"), function)(*args, **kwargs)
    except ValueError as error:
        raise ValueError(str(error)) from error  # Pydantic's own cannot be pickled.
