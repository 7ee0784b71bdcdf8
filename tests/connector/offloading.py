"""Lets vLLM's OffloadingConnector run in stepped engines, with copies that are as late as a GPU's.

Only what moves the bytes is a stand-in: the copy engine on vLLM 0.36, and the whole of the
`OffloadingWorker` on 0.32, which has no such seam.
"""

import contextlib
from unittest import mock

from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.cpu import spec

from kvrelay_connector.adapter.vllm_versions import RELEASE


class Device:
    """The copies that have been submitted and not made. While `slow`, only a wait makes one."""

    def __init__(self):
        self.slow = False
        self._queued = {}
        self._before_forward = []

    def submit(self, job, copy):
        self._queued[job] = copy

    def finish(self, job):
        self._queued.pop(job, lambda: None)()

    def is_done(self, job):
        if not self.slow:
            self.finish(job)
        return job not in self._queued

    def hold_forward_pass(self, job):
        self._before_forward += list(self._queued)[: list(self._queued).index(job) + 1]

    def before_forward(self):
        while self._before_forward:
            self.finish(self._before_forward.pop(0))


@contextlib.contextmanager
def copying_on(device):
    """An OffloadingConnector that is made in this context copies with `device`."""
    with contextlib.ExitStack() as stack:
        if RELEASE < (0, 36):
            stack.enter_context(
                mock.patch.object(
                    spec.CPUOffloadingSpec,
                    "get_worker",
                    lambda _, caches: _Worker(device, caches),
                )
            )
        else:
            runtime = _runtime(device)
            stack.enter_context(mock.patch.object(spec, "get_device_runtime", lambda: runtime))
        yield


def _runtime(device):
    from standin import offloading

    class Stream(offloading.Stream):
        def submit(self, batch, num_ops):
            device.submit(self, lambda: offloading.Stream.submit(self, batch, num_ops))

        def done(self):
            return device.is_done(self)

        def synchronize(self):
            device.finish(self)

        def make_compute_wait(self):
            if not self.done():
                device.hold_forward_pass(self)

    class Runtime(offloading.Runtime):
        # A shared region would need the process groups of a real engine.
        capabilities = offloading.RuntimeCapabilities(cpu_offload=True)

        def create_copy_engine(self, **options):
            engine = super().create_copy_engine(**options)
            engine.new_stream = Stream
            return engine

    return Runtime()


class _Worker(base.OffloadingWorker):
    def __init__(self, device, caches):
        self._device, self._tensors = device, [each.tensor for each in caches.tensors]
        self._host, self._jobs = {}, []

    def submit_store(self, job_id, src_spec, dst_spec):
        def copy():
            for block, chunk in zip(src_spec.block_ids, dst_spec.block_ids, strict=True):
                self._host[chunk] = [tensor[block].clone() for tensor in self._tensors]

        return self._submit(job_id, copy)

    def submit_load(self, job_id, src_spec, dst_spec):
        def copy():
            for chunk, block in zip(src_spec.block_ids, dst_spec.block_ids, strict=True):
                for tensor, page in zip(self._tensors, self._host[chunk], strict=True):
                    tensor[block] = page

        return self._submit(job_id, copy)

    def get_finished(self):
        done = [job for job in self._jobs if self._device.is_done(job)]
        self._jobs = [job for job in self._jobs if job not in done]
        return [base.TransferResult(job, success=True) for job in done]

    def wait(self, job_ids):
        for job in job_ids:
            self._device.finish(job)

    def _submit(self, job_id, copy):
        self._device.submit(job_id, copy)
        self._jobs.append(job_id)
        return True
