"""Wraps NIXL's agent in the few calls that kvrelay makes, and turns its errors into OSError."""

import importlib
import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.v1.kv_pb2 import Exposure, Region
from kvrelay.v1.types_pb2 import RankCache
from kvrelay_core.errors import SetupError

PROBE_BYTES = 64
# The serving thread sleeps in poll(), and traffic wakes it at once. This is only its timeout.
_POLL_MICROSECONDS = 100_000
# UCX's environment variables override these settings.
_UCX_SETTINGS = (
    "TCP_CONN_NB=y",  # Otherwise dialling a peer that drops packets holds up all other reads.
    "TCP_TX_SEG_SIZE=128k",  # The default of 8k is less than half as fast.
    "TCP_RX_SEG_SIZE=128k",
)
_RDMA_DEVICES = Path("/sys/class/infiniband")
_SHARED_MEMORY = {"sm", "shm", "posix", "sysv", "cma"}
_WITHOUT_RDMA = {"tcp", "self", "cuda", "cuda_copy", "cuda_ipc", *_SHARED_MEMORY}

Descriptors = NDArray[np.uint64]
"""A row for each range: its address, its length and its device's index."""


class NixlError(OSError):
    pass


class FencedError(Exception):
    """The agent has been retired by `fence`, so its reads are safe to restart on another."""


def nixl_bindings() -> ModuleType:
    """NIXL's raw bindings. Its Python wrapper fixes the poll timeout at 0, which spins a core."""
    try:
        return importlib.import_module("nixl._bindings")
    except ImportError as error:
        raise SetupError(
            f"--transport nixl needs NIXL in the engine's environment ({error}): "
            "install kvrelay[nixl]"
        ) from error


class Regions:
    """What an agent registers: the KV cache, and a few host bytes to try a connection with."""

    def __init__(self, allocations: Sequence[torch.Tensor]) -> None:
        self._probe = torch.zeros(PROBE_BYTES, dtype=torch.uint8, device="cpu")
        self.probe = _region(self._probe)
        self.allocations = [_region(allocation) for allocation in allocations]


class _Agent:
    """An agent with the UCX backend, and with `regions` registered."""

    def __init__(self, regions: Regions, *, loopback: bool, serves: bool) -> None:
        self._nixl = nixl = nixl_bindings()
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = serves, _POLL_MICROSECONDS
        # UCX listens on every interface unless told otherwise.
        settings = [*_UCX_SETTINGS, *(["NET_DEVICES=lo"] if loopback else [])]
        self._name = f"kvrelay-{secrets.token_hex(8)}"
        with _translated():
            self._native: Any = nixl.nixlAgent(self._name, config)
            self._native.createBackend("UCX", {"engine_config": ",".join(settings)})
            for region in [regions.probe, *regions.allocations]:
                extent = region.address, region.size, region.gpu, ""
                self._native.registerMem(nixl.nixlRegDList(self._segment(region), [extent]))

    def _segment(self, region: Region) -> Any:
        return self._nixl.VRAM_SEG if region.HasField("gpu") else self._nixl.DRAM_SEG


class ServingAgent(_Agent):
    """Lets peers read this worker's cache. Without RDMA, NIXL's own thread answers their reads, and
    does not need the GIL."""

    def __init__(self, regions: Regions, cache: RankCache, *, loopback: bool) -> None:
        super().__init__(regions, loopback=loopback, serves=True)
        self._regions = regions
        self.exposure = Exposure(
            agent=self._name,
            agent_metadata=self._native.getLocalMD(),
            cache=cache,
            allocations=regions.allocations,
            probe=regions.probe,
        )

    def close(self) -> None:
        self._native = None


class ReadingAgent(_Agent):
    """Reads from peers. It has no thread, so without RDMA bytes move only during its calls."""

    def __init__(self, regions: Regions, *, loopback: bool) -> None:
        self._gpus = {region.gpu for region in regions.allocations if region.HasField("gpu")}
        for gpu in self._gpus:
            torch.cuda.set_device(gpu)  # UCX registers memory in the calling thread's context.
        super().__init__(regions, loopback=loopback, serves=False)
        self._rdma = may_use_rdma(loopback=loopback)
        self._lock = threading.Lock()
        self._known: set[str] = set()
        self._unfinished: dict[int, str] = {}
        self.fenced = False

    def prepare(
        self, peer: Exposure, remote: tuple[Region, Descriptors], local: tuple[Region, Descriptors]
    ) -> int:
        """A handle for reading each remote range into its local one. Nothing moves yet."""
        nixl = self._nixl
        sides = [nixl.nixlXferDList(self._segment(side), rows) for side, rows in (local, remote)]
        with self._lock, _translated():
            self._check()
            if peer.agent not in self._known:
                self._native.loadRemoteMD(peer.agent_metadata)
                self._known.add(peer.agent)
            handle: int = self._native.createXferReq(nixl.NIXL_READ, *sides, peer.agent)
            self._unfinished[handle] = peer.agent
            return handle

    def start(self, handle: int) -> None:
        with self._lock, _translated():
            self._check()
            self._native.postXferReq(handle)

    def finish(self, handle: int) -> bool:
        """Move what can be moved, and say whether this read is whole. If so, its handle is void."""
        with self._lock, _translated():
            self._check()
            if self._native.getXferStatus(handle) != self._nixl.NIXL_SUCCESS:
                return False
            del self._unfinished[handle]
            self._native.releaseXferReq(handle)
            return True

    def forget(self, peer: Exposure) -> None:
        """Close the connection to a peer that no read is using."""
        with self._lock:
            if peer.agent in self._known and not self.fenced:
                self._known.remove(peer.agent)
                self._native.invalidateRemoteMD(peer.agent)

    def fence(self) -> set[str]:
        """Make sure that no unfinished read ever writes again.

        NIXL cannot cancel. A released read goes on, and so does one whose peer has been removed:
        the bytes land whenever that peer comes back. Only these two things stop them.

        - Hardware writes until its queues are destroyed, which destroying the agent does.
        - Software writes only when called, so it is enough never to call again. Here the agent
          must not be destroyed yet, because UCX aborts a process that answers a read on a closed
          socket, as a frozen peer would on waking.

        Returns the peers that may still answer. Call `close` once none of them can.
        """
        with self._lock:
            self.fenced = True
            peers = set(self._unfinished.values())
            # Releasing a handle moves bytes, so it cannot be left until the blocks are gone.
            while self._unfinished:
                self._native.releaseXferReq(self._unfinished.popitem()[0])
            # Within a host, UCX may have queued copies on a stream of its own.
            for gpu in self._gpus if peers else ():
                torch.cuda.synchronize(gpu)
            if self._rdma:
                self._native = None  # The only reference, so it is gone on return.
                return set()
            return peers

    def close(self) -> None:
        self.fence()
        self._native = None

    def _check(self) -> None:
        if self.fenced:
            raise FencedError


def _region(tensor: torch.Tensor) -> Region:
    gpu = tensor.device.index if tensor.is_cuda else None
    return Region(address=tensor.data_ptr(), size=tensor.numel(), gpu=gpu)


def may_use_rdma(*, loopback: bool) -> bool:
    """Whether UCX may use RDMA hardware. In doubt the answer is yes: a wrong no could corrupt a
    block, and a wrong yes can at worst make a peer restart. See `ReadingAgent.fence`."""
    devices = os.environ.get("UCX_NET_DEVICES", "lo" if loopback else "all")
    transports = set(os.environ.get("UCX_TLS", "all").split(","))
    return devices != "lo" and not transports <= _WITHOUT_RDMA and any(_RDMA_DEVICES.glob("*"))


@contextmanager
def _translated() -> Iterator[None]:
    """NIXL's exceptions have no base class of their own."""
    try:
        yield
    except Exception as error:
        if not type(error).__name__.startswith("nixl"):
            raise
        raise NixlError(f"NIXL failed with {error}") from None
