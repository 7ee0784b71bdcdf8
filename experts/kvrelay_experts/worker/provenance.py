"""Checks that the weights in a worker's memory are those that its fingerprint describes."""

from kvrelay_core.errors import SetupError

_READ_THE_CHECKPOINT = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "pt")


def check_load_format(name: str) -> None:
    if name.lower() not in _READ_THE_CHECKPOINT:
        raise SetupError(
            f"--load-format {name} may load other weights than the engines' checkpoint: "
            f"use one of {', '.join(_READ_THE_CHECKPOINT)}"
        )


def check_unchanged(announced: str, loaded: str) -> None:
    """Refuse weights that differ from those announced at start-up.

    A shard can be assigned much later, and by then the folder may hold another checkpoint.
    """
    if loaded != announced:
        raise SetupError(
            f"the checkpoint has changed since this worker started, from {announced} to {loaded}"
        )
