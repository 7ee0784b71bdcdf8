"""How many workers a `vllm serve` command asks for, found out before anything loads."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

import yaml

from kvrelay_core.errors import SetupError

_OTHER_SHORT = re.compile(r"-(?!(?:tp|pp|dp[lnrhe]?)(?:=|$))[a-zA-Z].*")


@dataclass(frozen=True, slots=True)
class Parallelism:
    dp: int = 1
    """The data-parallel ranks behind this one server."""
    tp: int = 1
    pp: int = 1

    @classmethod
    def of(cls, arguments: Sequence[str]) -> Self:
        """Read vLLM's arguments as it does: in any spelling, over those of its --config file."""
        # argparse would take another option, such as -p, for a short form of one of these.
        words = [_with_dashes(word) for word in arguments if not _OTHER_SHORT.fullmatch(word)]
        found, _ = _Parser().parse_known_args(words)
        if found.config:
            found, _ = _Parser().parse_known_args([*_words_in(found.config), *words])
        dp, local = found.data_parallel_size, found.data_parallel_size_local
        if found.data_parallel_external_lb or found.data_parallel_rank is not None:
            dp = 1
        elif local is not None and local != dp:
            if not found.data_parallel_hybrid_lb and found.data_parallel_start_rank is None:
                raise SetupError(
                    "data-parallel ranks on other hosts cannot reach this sidecar: give each "
                    "host its own sidecar and server, with --data-parallel-hybrid-lb"
                )
            dp = local
        return cls(dp, found.tensor_parallel_size, found.pipeline_parallel_size)

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.pp

    def check(self, declared: int | None, role: str) -> None:
        if declared is not None and declared != self.ranks:
            raise SetupError(
                f"the {role} role has {self.ranks} ranks "
                f"(DP {self.dp} x TP {self.tp} x PP {self.pp}), and --ranks says {declared}: "
                f"pass --ranks {self.ranks}, or change --data-parallel-size, "
                "--tensor-parallel-size or --pipeline-parallel-size"
            )


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False)
        self.add_argument("--config", type=Path)
        self.add_argument("--tensor-parallel-size", "-tp", type=_size, default=1)
        self.add_argument("--pipeline-parallel-size", "-pp", type=_size, default=1)
        self.add_argument("--data-parallel-size", "-dp", type=_size, default=1)
        self.add_argument("--data-parallel-size-local", "-dpl", type=int)
        self.add_argument("--data-parallel-rank", "-dpn", type=int)
        self.add_argument("--data-parallel-start-rank", "-dpr", type=int)
        for name, short in (("hybrid", "-dph"), ("external", "-dpe")):
            self.add_argument(
                f"--data-parallel-{name}-lb", short, action=argparse.BooleanOptionalAction
            )

    def error(self, message: str) -> NoReturn:
        raise SetupError(f"the engine's {message}")


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _words_in(config: Path) -> list[str]:
    try:
        options = yaml.safe_load(config.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"cannot read the engine's --config {config}: {error}") from error
    if not isinstance(options, dict):
        raise SetupError(f"the engine's --config {config} must map options to values")
    return [
        _with_dashes(f"--{name}" if value is True else f"--{name}={value}")
        for name, value in options.items()
        if value is not False and value is not None
    ]
