"""A value that is made from files, and made again when they change."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from kvrelay_core.errors import SetupError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Reloading(Generic[T]):
    """Call it for the value. Each call looks at the files, so no thread has to watch them.

    `load` raises SetupError if they are unusable. Only the first call passes that on. Later the
    last good value stays in force, as it must while a key and its certificate are replaced in turn.
    """

    def __init__(self, paths: Sequence[Path], load: Callable[[], T]) -> None:
        self._paths = paths
        self._load = load
        self._latest: tuple[object, T] | None = None

    def __call__(self) -> T:
        versions = list(map(_version, self._paths))
        if self._latest is None:
            self._latest = versions, self._load()
        elif versions != self._latest[0]:
            try:
                self._latest = versions, self._load()
                log.info("read %s again", ", ".join(map(str, self._paths)))
            except SetupError as error:
                self._latest = versions, self._latest[1]
                log.warning("%s. What was read before stays in force", error)
        return self._latest[1]


def _version(path: Path) -> tuple[int, int, int] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns, found.st_size
