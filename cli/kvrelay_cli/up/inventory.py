"""Which of this host's GPUs a local cluster may use, found out without loading CUDA."""

import os
import subprocess
import sys

from kvrelay_core.errors import SetupError

VISIBLE = "CUDA_VISIBLE_DEVICES"

_QUERY = ("nvidia-smi", "--query-gpu=index", "--format=csv,noheader")
_QUERY_SECONDS = 60
_NONE = ("-1", "none", "nodevfiles")


def find_gpus() -> list[str]:
    """The entries of CUDA_VISIBLE_DEVICES if the user has set it, or else every GPU's index."""
    if VISIBLE not in os.environ:
        return _installed()
    chosen: list[str] = []
    for entry in map(str.strip, os.environ[VISIBLE].split(",")):
        if not entry or entry.lower() in _NONE:
            break  # CUDA ignores the rest too.
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            raise SetupError(f"{VISIBLE} has {entry!r}, which is neither an index nor a UUID")
        if entry in chosen:
            raise SetupError(f"{VISIBLE} has {entry} twice")
        chosen.append(entry)
    indices = [entry for entry in chosen if entry.isdecimal()]
    if indices and (installed := _installed()):
        for index in indices:
            if int(index) >= len(installed):
                raise SetupError(
                    f"{VISIBLE} has {index}, and this host's GPUs are {', '.join(installed)}"
                )
    return chosen


def _installed() -> list[str]:
    """The GPUs' indices. There are none if the NVIDIA driver is missing or does not answer."""
    try:
        listing = subprocess.run(
            _QUERY, capture_output=True, text=True, timeout=_QUERY_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError) as error:
        if not isinstance(error, FileNotFoundError):
            print(f"Warning: nvidia-smi cannot list the GPUs: {error}", file=sys.stderr)
        return []
    return [line for line in map(str.strip, listing.stdout.splitlines()) if line.isdecimal()]
