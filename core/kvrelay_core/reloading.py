"""A value that is made from files, and made again when they change."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, Self, TypeVar

from kvrelay_core.errors import SetupError

log = logging.getLogger(__name__)

T = TypeVar("T")
RETRY_SECONDS = 5.0
"""Files may become usable without a change, as a certificate does that was not valid yet."""


class Reloading(Generic[T]):
    """Call it for the value. Each call looks at the files, so no thread has to watch them.

    `load` raises SetupError if they are unusable. Only the first call passes that on. Later the
    last good value stays in force, as it must while a key and its certificate are replaced in turn.
    """

    def __init__(self, paths: Sequence[Path], load: Callable[[], T]) -> None:
        self._paths = paths
        self._load = load
        self._latest: tuple[object, T] | None = None
        """The files' versions when they were last read, and the last good value."""
        self._retry_at = math.inf

    @classmethod
    def loaded(cls, paths: Sequence[Path], load: Callable[[], T]) -> Self:
        """Make the first call now, so that unusable files stop a process as it starts."""
        reloading = cls(paths, load)
        reloading()
        return reloading

    def __call__(self) -> T:
        versions = list(map(_version, self._paths))
        if self._latest is None:
            self._latest = versions, self._load()
        elif (is_new := versions != self._latest[0]) or time.monotonic() > self._retry_at:
            try:
                self._latest, self._retry_at = (versions, self._load()), math.inf
                log.info("read %s again", ", ".join(map(str, self._paths)))
            except SetupError as error:
                self._latest = versions, self._latest[1]
                self._retry_at = time.monotonic() + RETRY_SECONDS
                if is_new:
                    log.warning("%s. What was read before stays in force", error)
        return self._latest[1]


def _version(path: Path) -> tuple[int, int, int] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns, found.st_size
