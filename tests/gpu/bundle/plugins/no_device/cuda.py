"""Importing this makes torch answer as if it had an H100, whose memory is the host's."""

import contextlib
import inspect
from types import SimpleNamespace

import torch
from torch.utils._device import DeviceContext

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    shared_memory_per_block_optin=232448,
    total_memory=4 << 30,
    is_integrated=False,
)


class Idle(contextlib.nullcontext):
    """A stream, an event or a graph with nothing to do."""

    device = torch.device("cpu")
    cuda_stream = stream_id = device_index = device_type = 0

    def __init__(self, *_, **__):
        super().__init__()

    def _nothing(self, *_, **__):
        return True

    query = record = wait = synchronize = wait_stream = wait_event = _nothing
    capture_begin = capture_end = replay = reset = _nothing


class OnTheHost(torch.overrides.TorchFunctionMode):
    """Whatever this thread would put on the device, or in pinned memory, goes to plain memory."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        if function is torch.Tensor.pin_memory:
            return args[0]
        if function is torch.Tensor.record_stream:
            return None
        kwargs = {name: _host(value) for name, value in (kwargs or {}).items()}
        kwargs.pop("pin_memory", None)
        # No kernel fills its output, and stray indices in it would break what follows.
        return (torch.zeros if function is torch.empty else function)(*map(_host, args), **kwargs)


def _host(value):
    on_device = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return "cpu" if on_device else value


def _answer(module, **answers):
    """Replace functions of torch. A call that the real one would not take still fails."""

    def replace(name, answer):
        signature = inspect.signature(getattr(module, name))
        setattr(module, name, lambda *args, **kwargs: (signature.bind(*args, **kwargs), answer)[1])

    for name, answer in answers.items():
        replace(name, answer)


_both = {
    "current_stream": Idle(),
    "device_count": 1,
    "empty_cache": None,
    "max_memory_allocated": 0,
    "memory_allocated": 0,
    "memory_reserved": 0,
    "memory_stats": {},
    "reset_peak_memory_stats": None,
    "synchronize": None,
}
_answer(
    torch.accelerator,
    current_device_index=0,
    get_memory_info=(H100.total_memory, H100.total_memory),
    set_device_index=None,
    set_stream=None,
    **_both,
)
_answer(
    torch.cuda,
    _set_stream_by_id=None,  # vLLM wraps `set_stream` itself.
    current_device=0,
    get_device_capability=(H100.major, H100.minor),
    get_device_name=H100.name,
    get_device_properties=H100,
    graph=Idle(),
    graph_pool_handle=(0, 1),
    is_current_stream_capturing=False,
    mem_get_info=(H100.total_memory, H100.total_memory),
    set_device=None,
    stream=Idle(),
    **_both,
)
_answer(torch.cuda.memory, _snapshot={"allocator_settings": {"PYTORCH_CUDA_ALLOC_CONF": ""}})
torch.Stream = torch.Event = torch.cuda.Stream = torch.cuda.Event = torch.cuda.CUDAGraph = Idle
torch.Tensor.is_cuda = True

# `with torch.device(...)` sits below every other mode, where OnTheHost cannot see what it adds.
_enter_device = DeviceContext.__init__
DeviceContext.__init__ = lambda self, device: _enter_device(self, _host(device))
