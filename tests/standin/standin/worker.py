"""vLLM's GPU worker, less the steps that need a device."""

# First: vLLM's own stand-ins for streams, events and pinned memory.
import vllm.v1.worker.cpu.shm  # noqa: F401

# isort: split
import contextlib

import torch
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from standin import attention, interpreter, recurrence, sampling


class StandinWorker(Worker):
    def init_device(self):
        for kernels in (interpreter, attention, recurrence, sampling):
            kernels.install()
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self):
        return CompilationTimes(language_model=0.0, encoder=0.0)
