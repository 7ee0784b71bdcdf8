"""The `uncompiled` platform, less what only a driver can do."""

from uncompiled.platform import UncompiledPlatform


class DryRunPlatform(UncompiledPlatform):
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def check_and_update_config(cls, config):
        super().check_and_update_config(config)
        config.parallel_config.worker_cls = "no_device.worker.DryRunWorker"

    @classmethod
    def device_count(cls):
        return 1

    @classmethod
    def get_accelerator_view_from_cpu_tensor(cls, cpu_tensor):
        return cpu_tensor
