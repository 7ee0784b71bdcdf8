"""The two processes: a source that answers calls, and a reader that makes the contenders."""

import functools
import os
import socket
import time

from benchmarks.transport import blocks
from benchmarks.transport.bare import NixlEnd, socket_loop, ucx_settings
from benchmarks.transport.blocks import SIZE_MIB, Blocks, scattered
from kvrelay.v1.kv_pb2 import Read
from kvrelay.v1.types_pb2 import BlockRun, Chunk
from kvrelay_connector.memory.host import HostMemory
from kvrelay_connector.state.fetch import Fetch
from kvrelay_connector.state.messages import Grant
from kvrelay_connector.transport.dialer import Dialer, RemoteRank
from kvrelay_connector.transport.reader import KvReader
from kvrelay_connector.worker.connector_worker import ConnectorWorker
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.timing import duration

SIZES_MIB = (SIZE_MIB, 1024)


def chunk_of(mib, side):
    block_ids = scattered(mib, side)
    return Chunk(end_token=len(block_ids), blocks=[BlockRun(block_ids=block_ids)])


class Source:
    reset_peak_memory = staticmethod(blocks.reset_peak_memory)
    peak_memory = staticmethod(blocks.peak_memory)

    def __init__(self, pipe, bare_socket):
        self._pipe, self._socket = pipe, bare_socket
        self._blocks = Blocks("source")
        self._workers, self._ends = [], []

    def crc(self):
        return self._blocks.crc()

    def start_kvrelay(self, transport, settings):
        listener = socket.create_server(("127.0.0.1", 0))
        with ucx_settings(**settings):
            worker = ConnectorWorker(
                self._blocks.cache,
                listener,
                ClusterCredentials(),
                incarnation="life",
                tp_rank=0,
                transport=transport,
            )
        worker.apply(Grant(str(mib), "token", chunk_of(mib, "source")) for mib in SIZES_MIB)
        worker.publisher.finish_step()
        self._workers.append(worker)
        return f"127.0.0.1:{listener.getsockname()[1]}"

    def send(self):
        socket_loop(self._socket.sendmsg, self._blocks.segments)

    def start_nixl(self, settings):
        self._ends.append(NixlEnd(self._blocks, settings))
        return len(self._ends) - 1, self._ends[-1].introduction()

    def answer_reads(self, end):
        self._ends[end].answer_until(self._pipe.poll)
        self._pipe.recv()

    def prepare_writes(self, end, introduction):
        self._ends[end].prepare("WRITE", *introduction)

    def write(self, end, layers_in_flight):
        self._ends[end].move(layers_in_flight)

    def idle_share(self):
        before = time.process_time()
        time.sleep(1)
        return 100 * (time.process_time() - before)


def serve(pipe, bare_socket, core):
    os.sched_setaffinity(0, {core})
    source = Source(pipe, bare_socket)
    while True:
        name, args = pipe.recv()
        pipe.send(getattr(source, name)(*args))


class Reader:
    """Each method but `call` makes a contender: a function that moves the blocks once."""

    def __init__(self, pipe, bare_socket):
        self._pipe, self._socket = pipe, bare_socket
        self.blocks = Blocks("reader")

    def call(self, name, *args, meanwhile=lambda: None):
        self._pipe.send((name, args))
        meanwhile()
        return self._pipe.recv()

    def kvrelay(self, transport, **settings):
        address, cache = self.call("start_kvrelay", transport, settings), self.blocks.cache
        memory, dialer = HostMemory(cache.allocations), Dialer(ClusterCredentials())
        with ucx_settings(**settings):
            reader = KvReader(cache.map, memory, dialer, transport, loopback=True)
            reader.warm(RemoteRank(address, "life"), transport, 30)
        chunks = {mib: (chunk_of(mib, "source"), chunk_of(mib, "reader")) for mib in SIZES_MIB}

        def move(mib=SIZE_MIB):
            theirs, ours = chunks[mib]
            read = Read(lease_id=str(mib), read_token="token", incarnation="life", chunk=theirs)
            read.slices.extend(cache.map.whole(theirs.blocks).slices)
            read.silence_timeout.CopyFrom(duration(30))
            reader.read(Fetch("t", 1, address, read, cache.map.whole(ours.blocks), transport))

        return move

    def sockets(self):
        def receive(segments):
            return self._socket.recvmsg_into(segments, 0, socket.MSG_WAITALL)[0]

        loop = functools.partial(socket_loop, receive, self.blocks.segments)
        return functools.partial(self.call, "send", meanwhile=loop)

    def nixl_reads(self, settings, windows):
        """One contender for each number of layers in window."""
        far, introduction = self.call("start_nixl", settings)
        near = NixlEnd(self.blocks, settings)
        near.prepare("READ", *introduction)

        def read(window):
            near.move(window)
            self._pipe.send("over")

        def move(window):
            self.call("answer_reads", far, meanwhile=functools.partial(read, window))

        return {window: functools.partial(move, window) for window in windows}

    def nixl_writes(self, settings, windows):
        far, _ = self.call("start_nixl", settings)
        near = NixlEnd(self.blocks, settings)
        self.call("prepare_writes", far, near.introduction())

        def move(window):
            self.call("write", far, window, meanwhile=lambda: near.answer_until(self._pipe.poll))

        return {window: functools.partial(move, window) for window in windows}
