"""The first token of an 8B model on one GPU, which plain vLLM and a kvrelay pair share.

`make bench` has no GPU, so this runs by itself, in the environment of the GPU tests.
"""

import contextlib
import tempfile
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

from benchmarks.figures import Figure, percent
from benchmarks.results import FOLDER, measure
from benchmarks.systems import time_first_token
from benchmarks.tables import markdown
from tests.engines.answers import token_ids
from tests.engines.checks import COMPUTED, TRANSFERRED, assert_pulled, decode_counters
from tests.engines.fleet import Engine, Fleet
from tests.engines.models import few_graphs, llama_8b_shaped
from tests.engines.processes import eventually

ROUNDS, LENGTHS = 7, (2000, 8000)
ARGS = ["--load-format", "dummy", "--max-model-len", 8192, "--max-num-batched-tokens", 8192]
ARGS += ["--kv-cache-memory-bytes", "4G", "--gpu-memory-utilization", 0.25, *few_graphs(256)]
ARGS += ["--max-num-seqs", 8, "--served-model-name", "smollm"]  # `time_first_token` asks for it.


def run(logs):
    model, figures = llama_8b_shaped(), []
    with contextlib.closing(Engine(logs / "plain.log", model, ARGS)) as plain:
        for transport in ("tcp", "nixl") if find_spec("nixl") else ("tcp",):
            (folder := logs / transport).mkdir()
            # UCX otherwise reads GPU memory in place only on a machine with NVLink.
            env = {"KVRELAY_TRANSPORT": transport, "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
            with contextlib.closing(Fleet(folder, env)) as fleet:
                for name in ("prefill-0", "decode-0"):
                    fleet.serve(name, model, ARGS, proxied=False)
                plain.wait_ready()
                fleet.wait_ready()
                for length in LENGTHS:
                    figures += compare(plain, fleet, length, f"{transport}, {length:,} tokens")
                fleet.assert_clean()
    return figures


def compare(plain, fleet, length, row):
    samples, before = defaultdict(list), decode_counters(fleet)
    for turn in range(1 + ROUNDS):
        samples["plain"].append(time_first_token(plain.http, token_ids(length, f"{row} {turn}"))[1])
        for overlap in ("layer", "none"):
            with fleet.policy(overlap=f"OVERLAP_{overlap.upper()}"):
                prompt = token_ids(length, f"{row} {turn} {overlap}")
                answer, first_token = time_first_token(fleet["decode-0"].http, prompt)
                assert_pulled(transfer := fleet.transfer(answer), length)
            samples[overlap].append(first_token)
            samples[f"exposed, {overlap}"].append(transfer.exposed_ms)
        # The last transfer had no overlap, so all of its bytes moved in its exposed time.
        samples["rate"].append(transfer.bytes_pulled / transfer.exposed_ms / 1e6)

    def vllm_agrees():
        counted = decode_counters(fleet) - before
        assert (counted[TRANSFERRED], counted[COMPUTED]) == (2 * (1 + ROUNDS) * length, 0)

    eventually(vllm_agrees, timeout=20)
    samples = {name: values[1:] for name, values in samples.items()}  # The first turn warms up.

    first, exposed = {"table": "First token"}, {"table": "Exposed transfer"}
    return [
        Figure(f"{row}: plain vLLM", "ms", samples["plain"], **first),
        percent(f"{row}: kvrelay / plain", samples["layer"], samples["plain"], **first),
        percent(f"{row}: with no overlap / plain", samples["none"], samples["plain"], **first),
        Figure(f"{row}: by layer", "ms", samples["exposed, layer"], **exposed),
        Figure(f"{row}: with no overlap", "ms", samples["exposed, none"], **exposed),
        Figure(f"{row}: which is a rate of", "GB/s", samples["rate"], **exposed),
    ]


if __name__ == "__main__":
    result = measure("gpu", Path(tempfile.mkdtemp(prefix="kvrelay-gpu-")))
    FOLDER.mkdir(parents=True, exist_ok=True)
    result.write(FOLDER / "gpu.json")
    print(markdown(result.figures))
