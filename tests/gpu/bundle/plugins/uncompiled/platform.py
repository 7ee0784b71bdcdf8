"""vLLM's CUDA platform, with every choice of kernel made for Triton or PyTorch."""

from vllm.platforms.cuda import CudaPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum


class UncompiledPlatform(CudaPlatform):
    @classmethod
    def apply_config_platform_defaults(cls, config):
        super().apply_config_platform_defaults(config)
        config.compilation_config.custom_ops = ["none"]
        config.parallel_config.disable_custom_all_reduce = True
        config.parallel_config.worker_cls = "uncompiled.worker.UncompiledWorker"

    @classmethod
    def get_default_ir_op_priority(cls, config):
        from vllm.config.kernel import IrOpPriorityConfig

        return IrOpPriorityConfig.with_default(["native"])

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, *args, **kwargs):
        backend = selected_backend or AttentionBackendEnum.TRITON_ATTN
        return super().get_attn_backend_cls(backend, *args, **kwargs)
