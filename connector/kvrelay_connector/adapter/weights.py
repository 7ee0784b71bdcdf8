"""An identity for the weights in a folder, whose path and name prove nothing."""

import hashlib
from pathlib import Path

_FILES = ("*.safetensors", "*.bin", "*.pt", "*.gguf", "adapter_config.json")
_SAMPLES_PER_FILE = 64


def sample_weights(folder: Path) -> str:
    """A digest of evenly spaced pages. Reading everything would take as long as loading it."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _FILES for path in folder.glob(pattern)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(_SAMPLES_PER_FILE):
                file.seek(size * sample // _SAMPLES_PER_FILE)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]
