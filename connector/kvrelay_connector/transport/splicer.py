"""Hands memory to a socket by reference, which spares the sender its copy.

`vmsplice` puts the pages into a pipe, and `splice` moves them on. The network card, or on one
host the receiver, then reads them in place, at some time after both calls have returned.
"""

import ctypes
import fcntl
import os
from array import array
from collections.abc import Sequence

# The largest pipe that a process may ask for without privileges.
_PIPE_BYTES = 1 << 20
MAX_SEGMENTS = os.sysconf("SC_IOV_MAX")

# This call never blocks here, so PyDLL keeps the GIL, which takes milliseconds to win back.
_vmsplice = ctypes.PyDLL(None, use_errno=True).vmsplice
_vmsplice.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint
_vmsplice.restype = ctypes.c_ssize_t


class Splicer:
    """The pipe through which one connection sends without copying."""

    def __init__(self) -> None:
        """Raises OSError in a sandbox without these calls, or past the user's quota of pipes."""
        self._read_end, self._write_end = os.pipe()
        try:
            fcntl.fcntl(self._write_end, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            self._fill_pipe(array("L", [0, 0]), 0)
        except OSError:
            self.close()
            raise

    def send(self, descriptor: int, segments: Sequence[memoryview]) -> None:
        vector = array("L")  # Of `struct iovec`: an address, then a length.
        for segment in segments:
            vector.extend((ctypes.addressof(ctypes.c_char.from_buffer(segment)), len(segment)))
        first = 0
        while first < len(vector):
            piped = entered = self._fill_pipe(vector, first)
            while first < len(vector) and entered >= vector[first + 1]:
                entered -= vector[first + 1]
                first += 2
            if entered:
                vector[first] += entered
                vector[first + 1] -= entered
            more = os.SPLICE_F_MORE if first < len(vector) else 0
            while piped:
                piped -= os.splice(self._read_end, descriptor, piped, flags=more)

    def close(self) -> None:
        os.close(self._read_end)
        os.close(self._write_end)

    def _fill_pipe(self, vector: "array[int]", first: int) -> int:
        """Fill the empty pipe from `vector[first:]`, and say how many bytes it took."""
        address = vector.buffer_info()[0] + first * vector.itemsize
        count = min((len(vector) - first) // 2, MAX_SEGMENTS)
        size: int = _vmsplice(self._write_end, address, count, os.SPLICE_F_NONBLOCK)
        if size < 0:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
        return size
