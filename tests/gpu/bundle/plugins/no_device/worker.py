from vllm.v1.worker.gpu_worker import Worker

from no_device.cuda import OnTheHost


class DryRunWorker(Worker):
    def init_device(self):
        OnTheHost().__enter__()
        super().init_device()
