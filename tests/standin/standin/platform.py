"""What vLLM asks of a platform, answered for a CPU that is to be treated as a GPU."""

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum

KV_CACHE_BYTES = 1 << 29
"""The default for --kv-cache-memory-bytes, since there is no device memory to profile."""


class StandinPlatform(Platform):
    """It is out of tree, and not vLLM's CPU platform, so vLLM takes the branches for a GPU."""

    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    device_control_env_var = "STANDIN_VISIBLE_DEVICES"
    supported_dtypes = (torch.bfloat16, torch.float16, torch.float32)

    @classmethod
    def check_and_update_config(cls, config):
        from vllm.config import CompilationMode, CUDAGraphMode

        from standin import offloading

        offloading.install()
        cache, parallel = config.cache_config, config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "standin.worker.StandinWorker"
        parallel.disable_custom_all_reduce = True
        config.compilation_config.mode = CompilationMode.NONE
        config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        cache.enable_extensible_kv_cache = False  # It is made of CUDA's virtual memory.
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or KV_CACHE_BYTES
        # This is not left to the worker, because an FFN worker has experts and no vLLM worker.
        if config.model_config and config.model_config.is_moe:
            from standin import experts

            experts.install()

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        if attn_selector_config.use_sparse:
            from standin import sparse

            sparse.install()
            return "standin.sparse.Backend"
        default = "TRITON_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"
        return (selected_backend or AttentionBackendEnum[default]).get_path()

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

        return MLAPrefillBackendEnum.CPU.get_class()

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm.distributed.device_communicators.cpu_communicator.CpuCommunicator"

    @classmethod
    def get_punica_wrapper(cls):
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    # As on a GPU, attention is one opaque operation, which fires a connector's layer hooks.
    opaque_attention_op = support_hybrid_kv_cache = classmethod(lambda cls: True)

    # The worker replaces torch.cuda's streams by ones that do nothing, so look them up late.
    current_stream = staticmethod(lambda: torch.cuda.current_stream())
    Stream = staticmethod(lambda: torch.cuda.Stream())
    stream = staticmethod(lambda stream: torch.cuda.stream(stream))

    # There is no device to set up or to ask.
    import_kernels = check_runner_kv_caches_multi_layer = classmethod(lambda cls: None)
    set_device = manual_seed_all = classmethod(lambda cls, _: None)
    is_pin_memory_available = classmethod(lambda cls: False)
    inference_mode = classmethod(lambda cls: torch.no_grad())
    get_device_name = classmethod(lambda cls, device_id=0: "cpu")
    num_compute_units = classmethod(lambda cls, device_id=0: 1)

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device=None):
        return psutil.Process().memory_info().rss
