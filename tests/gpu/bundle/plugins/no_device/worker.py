from uncompiled.worker import UncompiledWorker

from no_device.cuda import OnTheHost


class DryRunWorker(UncompiledWorker):
    def init_device(self):
        OnTheHost().__enter__()
        super().init_device()
