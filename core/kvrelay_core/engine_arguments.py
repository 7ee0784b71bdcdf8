"""Reads a few of vLLM's options as vLLM would, without the seconds that importing it takes."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import yaml

from kvrelay_core.errors import SetupError

_SHORT_OPTION = re.compile(r"-[a-zA-Z][^=0-9]*")


class EngineArguments(argparse.ArgumentParser):
    """A parser for some of vLLM's options. Add those of interest, and `read` ignores the rest."""

    def __init__(self, *, reads_config: bool = True) -> None:
        """A wrapper script's --config may be its own, and is then not to be read."""
        super().__init__(add_help=False)
        self.add_argument("--config", type=Path)
        self._reads_config = reads_config

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Any spelling that vLLM takes is understood, and the command overrides its --config.

        The result's `others` has the words that were ignored.
        """
        words = [_with_dashes(word) for word in arguments if not self._is_foreign_short(word)]
        found, others = self.parse_known_args(words)
        if found.config and self._reads_config:
            found, others = self.parse_known_args([*_words_in(found.config), *words])
        found.others = others
        return found

    def error(self, message: str) -> NoReturn:
        raise SetupError(f"the engine's {message}")

    def _is_foreign_short(self, word: str) -> bool:
        """Whether this is a short option that was not added, which argparse must not be shown.

        It would take -p, for example, for an abbreviation of -pp.
        """
        short = _SHORT_OPTION.match(word)
        return short is not None and short[0] not in self._option_string_actions


def _with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _text(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def _words_in(config: Path) -> list[str]:
    try:
        options = yaml.safe_load(config.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"cannot read the engine's --config {config}: {error}") from error
    if not isinstance(options, dict):
        raise SetupError(f"the engine's --config {config} must map options to values")
    words = []
    for name, value in options.items():
        if isinstance(value, list):
            words += [_with_dashes(f"--{name}"), *map(_text, value)] if value else []
        elif value is not False and value is not None:
            words.append(_with_dashes(f"--{name}" if value is True else f"--{name}={_text(value)}"))
    return [*words, f"--config={config}"]  # This ends a list, which would take in the model.
