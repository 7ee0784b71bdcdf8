"""The copy engine that vLLM's OffloadingConnector asks of a platform. All the rest is vLLM's."""

import ctypes
import time

import numpy as np
from vllm.platforms import PlatformEnum
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory


class Stream(CopyStream):
    """Its copies are done as soon as they are submitted."""

    def submit(self, batch, num_ops):
        began = time.monotonic()
        for op in range(num_ops):
            ctypes.memmove(int(batch.dst_ptrs[op]), int(batch.src_ptrs[op]), int(batch.sizes[op]))
        self._seconds = time.monotonic() - began

    def elapsed_seconds(self):
        return self._seconds

    def done(self):
        return True

    wait_for_compute = make_compute_wait = wait_for = lambda self, *_: None
    abort = synchronize = lambda self: None


class Engine(CopyEngine):
    def __init__(self, device_to_cpu):
        self.device_to_cpu = device_to_cpu

    def new_stream(self):
        return Stream()

    def new_batch(self, num_ops):
        return CopyBatch(*(np.empty(num_ops, kind) for kind in (np.uint64, np.uint64, np.int64)))


class Runtime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def create_copy_engine(self, *, device_to_cpu, host_memory_is_pinned, page_sizes):
        return Engine(device_to_cpu)


def install():
    if PlatformEnum.OOT not in DeviceRuntimeFactory._registry:
        DeviceRuntimeFactory.register(PlatformEnum.OOT, __name__, "Runtime")
