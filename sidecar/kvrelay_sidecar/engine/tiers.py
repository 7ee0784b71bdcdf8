"""Takes the options for host and disk tiers out of the operator's command.

vLLM has room for one `--kv-transfer-config`, and `--kv-offloading-size` overwrites the connector
in it. So the sidecar turns both into siblings of its own connector, and passes neither on.
"""

import argparse
import json
import os
import re
from collections.abc import Sequence
from typing import Any

from kvrelay_core.engine_arguments import EngineArguments
from kvrelay_core.errors import SetupError
from kvrelay_core.siblings import EXTRA, TransferConfig, siblings_in

_TRANSFER, _SIZE = "--kv-transfer-config", "--kv-offloading-size"
_BACKEND = "--kv-offloading-backend"
_IGNORE_ROLES = ("OffloadingConnector", "SimpleCPUOffloadConnector")
_STRING_OR_SIZE = re.compile(r'"(?:[^"\\]|\\.)*"|\b(\d+(?:\.\d+)?)([kKmMgGtT])\b')


def take_tiers(
    arguments: Sequence[str], *, reads_config: bool
) -> tuple[list[str], list[TransferConfig]]:
    """The arguments to pass on, and the siblings that the others ask for.

    `reads_config` says whether a `--config` among them is known to be vLLM's.
    """
    rest, taken, dotted = _split(arguments)
    in_file = _read(rest if reads_config else [])
    options = _read([*rest, *taken] if reads_config else taken)
    if in_file.kv_offloading_size is not None:
        rest += [_SIZE, "None"]  # The command overrides the file.
    # As in vLLM, dotted keys replace a whole value and do not add to it.
    own = dotted or _parse(options.kv_transfer_config)
    together = {"connectors": _with_offloading(own, options)}
    siblings = [
        # A consumer's role would turn on --enable-mm-embeds.
        sibling | {"kv_role": "kv_producer"}
        if sibling["kv_connector"] in _IGNORE_ROLES
        else sibling
        for sibling in siblings_in({"kv_connector": "MultiConnector", EXTRA: together})
    ]
    if siblings and "engine_id" in own:  # Keep a MultiConnector's id, though it is taken apart.
        siblings[0] = {"engine_id": own["engine_id"]} | siblings[0]
    return rest, siblings


def _split(arguments: Sequence[str]) -> tuple[list[str], list[str], TransferConfig]:
    """The other arguments, the tiers' options, and the config that any dotted keys spell out."""
    rest, taken, words = [], [], iter(arguments)
    dotted: TransferConfig = {}
    for word in words:
        name, equals, value = word.partition("=")
        option, *keys = name.split(".")
        if (option := option.replace("_", "-")) not in (_TRANSFER, _SIZE, _BACKEND):
            rest.append(word)
            continue
        if not equals and (value := next(words, "--")).startswith("--"):
            raise SetupError(f"the engine's {name} needs a value")
        if keys:
            _assign(dotted, keys, value)
        else:
            taken.append(f"{option}={value}")
    return rest, taken, dotted


def _assign(config: dict[str, Any], keys: list[str], text: str) -> None:
    *path, last = keys
    for key in path:
        if not isinstance(config.get(key), dict):
            config[key] = {}
        config = config[key]
    try:
        value = text.split(",") if last.endswith("+") else _loads(text)
    except ValueError:
        value = text
    earlier = config.get(last := last.removesuffix("+"))
    if isinstance(earlier, list) and isinstance(value, list):
        value = earlier + value
    elif isinstance(earlier, dict) and isinstance(value, dict):
        value = earlier | value
    config[last] = value


def _read(arguments: Sequence[str]) -> argparse.Namespace:
    options = EngineArguments()
    options.add_argument(_TRANSFER, default="{}")
    options.add_argument(_SIZE, type=gibibytes)
    options.add_argument(_BACKEND, choices=("native", "lmcache"), default="native")
    found = options.read(arguments)
    if any(word.startswith(f"{_TRANSFER}.") for word in found.others):
        # vLLM would let these override the sidecar's own value.
        raise SetupError(
            f"in the engine's --config {found.config}, write kv-transfer-config as one mapping, "
            "without dotted keys"
        )
    return found


def gibibytes(text: str) -> float | None:
    """The type of a size. argparse puts this function's name in its error."""
    if text in ("", "None"):
        return None
    if not 0 < (size := float(text)) < float("inf"):
        raise ValueError(text)
    return size


def _parse(text: str) -> TransferConfig:
    try:
        config = {} if text in ("", "None") else _loads(text)
    except ValueError as error:
        raise SetupError(f"the engine's {_TRANSFER} is not JSON: {error}") from error
    if not isinstance(config, dict):
        raise SetupError(f"the engine's {_TRANSFER} must be a JSON object")
    return config


def _loads(text: str) -> Any:
    """JSON in which, as for vLLM, a number may be written like 80g (decimal) or 80G (binary)."""

    def expand(match: re.Match[str]) -> str:
        if (unit := match[2]) is None:
            return match[0]
        base = 1024 if unit.isupper() else 1000
        return str(int(float(match[1]) * base ** (1 + "kmgt".index(unit.lower()))))

    return json.loads(_STRING_OR_SIZE.sub(expand, text))


def _with_offloading(own: TransferConfig, options: argparse.Namespace) -> list[TransferConfig]:
    """The operator's config, and the connector that vLLM would make of `--kv-offloading-size`."""
    if options.kv_offloading_size is None:
        return [own] if own else []
    name, size = "LMCacheMPConnector", {}  # LMCache's server has a size of its own.
    if options.kv_offloading_backend == "native":
        simple = os.environ.get("VLLM_USE_SIMPLE_KV_OFFLOAD", "0") != "0"
        name = "SimpleCPUOffloadConnector" if simple else "OffloadingConnector"
        size = {"cpu_bytes_to_use": int(options.kv_offloading_size * (1 << 30))}
    offloading = {"kv_connector": name, "kv_role": "kv_both"}
    if own.get("kv_connector", name) != name:
        return [offloading | {EXTRA: size}, own]
    # As in vLLM, the operator's config then holds more settings of this same connector.
    [merged] = siblings_in(own | offloading)
    return [merged | {EXTRA: merged.get(EXTRA, {}) | size}]
