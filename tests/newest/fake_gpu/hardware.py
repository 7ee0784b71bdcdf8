"""Answers for all that vLLM asks of a GPU, its driver and its compiled libraries."""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import os
import sys
import types
from unittest import mock

import torch

CAPABILITIES = {"H100": (9, 0), "B200": (10, 0)}
_COMPILED = (
    *("cuda", "cutlass", "flashinfer", "quack", "torchvision"),
    "vllm.model_executor.kernels.mhc.tilelang_kernels",
    *("vllm._C", "vllm._moe_C", "vllm._flashmla", "vllm._qutlass"),
    *("vllm.vllm_flash_attn._vllm", "vllm.vllm_flash_attn.cute"),
)


def install(name, folder):
    """Make this process, which has not imported vLLM, look like a host with eight such GPUs."""
    os.chdir(folder)
    os.environ.update(
        VLLM_PLUGINS="",  # Or the stand-in platform would take the place of CUDA's.
        VLLM_CACHE_ROOT=str(folder),
        VLLM_LOGGING_LEVEL="ERROR",
        HF_HUB_OFFLINE="1",
    )
    for variable in ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES", "VLLM_KV_CACHE_LAYOUT"):
        os.environ.pop(variable, None)
    # These look for some of the same libraries, and must not find the stubs.
    for module in ("torch._dynamo", "torch._inductor.codecache", "transformers", "xgrammar"):
        importlib.import_module(module)
    sys.meta_path.insert(0, _Stubs())
    _fake_operators()
    _fake_device(name)
    _select_platform()


class OnMeta(torch.overrides.TorchFunctionMode):
    """Puts on the meta device whatever a model's constructor would put on the GPU."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        def moved(value):
            is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
            return "meta" if is_gpu else value

        kwargs = {key: moved(value) for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = "meta"
        if function is torch.Tensor.item and args[0].is_meta:
            return 1.0
        return function(*map(moved, args), **kwargs)


class _Stub(types.ModuleType):
    """A package that has every name."""

    __path__ = ()
    __version__ = "99.0.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        # vLLM subclasses FlashInfer's wrappers, so those have to be classes.
        is_class = name.endswith("Wrapper")
        value = type(name, (_Anything,), {}) if is_class else mock.MagicMock(name=name)
        setattr(self, name, value)
        return value


class _Anything:
    def __init__(self, *_args, **_kwargs):
        pass

    def run(self):
        pass


class _Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, _path=None, _target=None):
        if name.startswith(_COMPILED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Stub(spec.name)

    def exec_module(self, module):
        pass


def _fake_operators():
    """Every operator of vLLM's compiled libraries exists, and does nothing."""
    for library in ("_C", "_moe_C", "_C_cache_ops"):
        setattr(torch.ops, library, _Stub(library))
    register = torch.library.register_fake

    def register_unless_compiled(operator, function=None, **options):
        if isinstance(operator, str) and operator.startswith("_"):
            return function or (lambda function: function)
        return register(operator, function, **options)

    torch.library.register_fake = register_unless_compiled


def _fake_device(name):
    major, minor = CAPABILITIES[name]
    properties = types.SimpleNamespace(
        name=f"NVIDIA {name}",
        major=major,
        minor=minor,
        total_memory=80 << 30,
        multi_processor_count=132,
        shared_memory_per_block_optin=227 << 10,
        is_integrated=False,
    )
    torch.cuda.get_device_capability = lambda *_: (major, minor)
    torch.cuda.get_device_name = lambda *_: properties.name
    torch.cuda.get_device_properties = lambda *_: properties
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.device_index = contextlib.nullcontext
    torch.accelerator.empty_cache = lambda: None
    torch.cuda.Stream = torch.cuda.Event = torch.Event = _Anything


def _select_platform():
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class Gpus(NonNvmlCudaPlatform):
        device_count = classmethod(lambda _: 8)
        get_cuda_runtime_major = classmethod(lambda _: 13)
        is_confidential_compute = classmethod(lambda _: False)
        is_pin_memory_available = classmethod(lambda _: False)

    vllm.platforms._current_platform = Gpus()

    import vllm.triton_utils
    import vllm.utils.flashinfer
    import vllm.v1.attention.backends.flashinfer as flashinfer_backend
    from vllm.model_executor.layers import sparse_attn_indexer
    from vllm.model_executor.models import registry

    sparse_attn_indexer.has_deep_gemm = lambda: True
    # vLLM would inspect a model's class in a new process, which has no GPU.
    registry._run_in_subprocess = lambda function: function()
    # It would ask NVIDIA's server whether FlashInfer's kernels can be downloaded.
    vllm.utils.flashinfer.has_nvidia_artifactory = lambda: True
    flashinfer_backend._get_multi_ctas_kv_counter_buffer = lambda *_, **__: None
    vllm.triton_utils.triton.Config = lambda kwargs=None, **options: types.SimpleNamespace(
        **{"kwargs": kwargs, "num_stages": 3, "num_warps": 4} | options
    )
