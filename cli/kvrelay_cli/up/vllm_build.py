"""What the installed vLLM needs, found out without the seconds that importing it takes."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from kvrelay_core.errors import SetupError


@dataclass(frozen=True, slots=True)
class EngineDefaults:
    """Settings for the installed vLLM, which the user's environment and arguments override."""

    env: Mapping[str, str] = field(default_factory=dict)
    options: Sequence[Sequence[str]] = ()
    uses_gpus: bool = True

    def arguments(self, given: Sequence[str]) -> list[str]:
        names = {_option_name(argument) for argument in given if argument.startswith("--")}
        kept = [option for option in self.options if _option_name(option[0]) not in names]
        return [*(argument for option in kept for argument in option), *given]


CPU_DEFAULTS = EngineDefaults(
    env={
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        # Left alone, every engine would pin a thread to each of the same cores.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "VLLM_NO_USAGE_STATS": "1",
    },
    options=(("--enforce-eager",), ("--dtype", "float32"), ("--max-num-batched-tokens", "512")),
    uses_gpus=False,
)


def engine_defaults() -> EngineDefaults:
    if find_spec("vllm") is None:
        raise SetupError(
            f"vLLM is not installed for {sys.executable}. Install kvrelay beside vLLM, "
            "or run `make setup` in a checkout for a CPU build"
        )
    is_cpu_build = _version("vllm-cpu") or "cpu" in _version("vllm")
    return CPU_DEFAULTS if is_cpu_build else EngineDefaults()


def _version(distribution: str) -> str:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return ""


def _option_name(argument: str) -> str:
    return argument.partition("=")[0].replace("_", "-").removeprefix("--").removeprefix("no-")
