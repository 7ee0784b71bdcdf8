"""The `vllm.general_plugins` entry point."""


def register() -> None:
    """Does nothing unless the engine has opted in."""
