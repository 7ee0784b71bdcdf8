"""The optional check on a chunk's bytes, taken from KV memory at both ends."""

import zlib
from collections.abc import Iterable


def extend(crc: int, segments: Iterable[memoryview]) -> int:
    for segment in segments:
        crc = zlib.crc32(segment, crc)
    return crc
