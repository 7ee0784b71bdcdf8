from vllm.model_executor.warmup import kernel_warmup
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker.gpu_worker import Worker


class UncompiledWorker(Worker):
    def init_device(self):
        # Triton 3.6 takes about a minute to compile the kernel for top-k and top-p, which every
        # engine would warm up. The tests are greedy, so vLLM's PyTorch version will do.
        topk_topp_triton._supported_device = lambda: False
        # Whatever the model, this imports one with a vision tower, and so torchvision.
        kernel_warmup.qwen_vl_triton_warmup = lambda runner: None
        super().init_device()
