"""The memory at each end, and the blocks that every contender moves."""

import mmap
import os
import random
import zlib
from pathlib import Path

import torch

from kvrelay_connector.memory.tensors import KvCache
from tests.connector.dense import dense_map

MIB = 1 << 20
LAYERS, POOL, BLOCK_BYTES = 32, 1024, 64 << 10
SIZE_MIB = 256


class Blocks:
    """Page-aligned, as KV caches are. A bytearray's offset slows the kernel's copy unevenly."""

    def __init__(self, side):
        size = POOL * BLOCK_BYTES
        noise = memoryview(os.urandom(size + LAYERS))
        memory = [memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE)) for _ in range(LAYERS)]
        for n, layer in enumerate(memory):
            layer[:] = noise[n : n + size]
        tensors = [torch.frombuffer(layer, dtype=torch.uint8) for layer in memory]
        self.cache = KvCache(dense_map(LAYERS, 1, BLOCK_BYTES), tensors, {})
        starts = [block_id * BLOCK_BYTES for block_id in scattered(SIZE_MIB, side)]
        self.segments = [[layer[at : at + BLOCK_BYTES] for at in starts] for layer in memory]
        self.addresses = [[tensor.data_ptr() + at for at in starts] for tensor in tensors]

    def crc(self):
        return [zlib.crc32(b"".join(layer)) for layer in self.segments]

    def clear(self):
        for layer in self.segments:
            for segment in layer:
                segment[:] = bytes(BLOCK_BYTES)


def scattered(mib, side):
    """Every other block at most, so that no two join into one segment."""
    return random.Random(side).sample(range(0, POOL, 2), mib * MIB // (LAYERS * BLOCK_BYTES))


def reset_peak_memory():
    Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


def peak_memory():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
