"""A SIMULATION: what overlap would save on GPUs, by the model in `pipeline`."""

from benchmarks.figures import Figure
from benchmarks.pipeline import Prefill

TOKENS, CHUNK, BLOCK = 8192, 2048, 16
LINKS = {
    "10 Gbit/s Ethernet": 10e9,
    "25 Gbit/s Ethernet": 25e9,
    "100 Gbit/s Ethernet": 100e9,
    "400 Gbit/s RDMA": 400e9,
    "8 x 400 Gbit/s RDMA": 3200e9,
}


def _deployment(layers, layer_bytes, tokens_per_second, step_ms):
    prefill_ms = 1000 * TOKENS / tokens_per_second
    return Prefill(TOKENS, layers, layers * layer_bytes, BLOCK, CHUNK, prefill_ms, step_ms)


# The shapes are those of Llama 3 and DeepSeek-V3 with 16-bit caches. The speeds are assumptions.
DEPLOYMENTS = {
    "8B, 1 GPU": _deployment(32, 2 * 8 * 128 * 2, tokens_per_second=25_000, step_ms=8),
    "70B, 4 GPUs": _deployment(80, 2 * 8 * 128 * 2, tokens_per_second=11_000, step_ms=20),
    "MLA 671B, 8 GPUs": _deployment(61, (512 + 64) * 2, tokens_per_second=15_000, step_ms=25),
}
DECODE_ENGINES = {"idle": False, "busy": True}


def saving(prefill, bits_per_second, busy):
    """In percent of the time to first token of a connector that pulls after the prefill."""
    by_layer = prefill.pulled_by_layer(bits_per_second, busy)
    return 100 * (1 - by_layer / prefill.pulled_afterwards(bits_per_second, busy))


def run(logs):
    table = "Simulated saving in the time to first token, {} decode engine"
    return [
        Figure(f"{link}: {name}", "%", [saving(prefill, speed, busy)], table=table.format(state))
        for state, busy in DECODE_ENGINES.items()
        for link, speed in LINKS.items()
        for name, prefill in DEPLOYMENTS.items()
    ]
