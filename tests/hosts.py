"""Hosts on a switch that can lose their packets, each a network namespace.

The namespaces have no names: only descriptors, sockets and processes hold them. So they end with
the test's processes however those end, and the machine's own network is never touched.
"""

import contextlib
import ctypes
import itertools
import os
import socket
import threading
from pathlib import Path

import pytest

from tests.project.tools import program, run

_CLONE_NEWNET = 0x40000000
_OWN_NAMESPACE = Path("/proc/thread-self/ns/net")
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def _coming_back():
    with _OWN_NAMESPACE.open() as home:
        try:
            yield
        finally:
            _check(_libc.setns(home.fileno(), _CLONE_NEWNET))


class Namespace:
    def __init__(self):
        try:
            with _coming_back():
                _check(_libc.unshare(_CLONE_NEWNET))
                self._descriptor = os.open(_OWN_NAMESPACE, os.O_RDONLY)
        except PermissionError:
            pytest.skip("making network namespaces needs root")
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    @contextlib.contextmanager
    def entered(self):
        """Sockets, threads and processes that this thread makes meanwhile stay in here."""
        with _coming_back():
            _check(_libc.setns(self._descriptor, _CLONE_NEWNET))
            yield

    def run(self, command):
        name, *args = command.split()
        with self.entered():
            return run(program(name), *args)

    def close(self):
        os.close(self._descriptor)


class Host(Namespace):
    def __init__(self, number):
        super().__init__()
        self.address = f"192.0.2.{number}"
        self.mac = f"02:00:00:00:00:{number:02x}"
        self.port = f"port{number}"
        """Its device on the switch."""

    def connect(self, address, port, timeout=10):
        with self.entered():
            return socket.create_connection((address, port), timeout)


class Network(contextlib.ExitStack):
    def __init__(self, *names):
        super().__init__()
        with contextlib.ExitStack() as stack:
            self._switch = stack.enter_context(contextlib.closing(Namespace()))
            self._switch.run("ip link add name switch up type bridge")
            self._hosts = {}
            for number, name in enumerate(names, 1):
                self._hosts[name] = stack.enter_context(contextlib.closing(Host(number)))
                self._plug_in(self._hosts[name])
            # If ARP went unanswered, a host's own kernel would report the partition.
            for host, other in itertools.permutations(self._hosts.values(), 2):
                host.run(f"ip neigh add {other.address} lladdr {other.mac} dev eth0 nud permanent")
            self.push(stack.pop_all())

    def __getitem__(self, name):
        return self._hosts[name]

    @contextlib.contextmanager
    def partition(self, one, other):
        """The switch drops all that these two send each other, and tells neither. One at a time."""

        def isolate(setting):
            for name in (one, other):
                port = self[name].port
                self._switch.run(f"ip link set dev {port} type bridge_slave isolated {setting}")

        isolate("on")
        try:
            yield
        finally:
            isolate("off")

    @contextlib.contextmanager
    def slowed(self, source, source_port, target, rate):
        """Limit what one port of `source` sends to `target`, and nothing else."""
        device, tc = f"dev {self[target].port}", self._switch.run
        match = f"match ip src {self[source].address} match ip sport {source_port} 0xffff"
        tc(f"tc qdisc add {device} root handle 1: htb")
        try:
            tc(f"tc class add {device} parent 1: classid 1:1 htb rate {rate}")
            tc(f"tc qdisc add {device} parent 1:1 bfifo limit 64kb")
            tc(f"tc filter add {device} parent 1: protocol ip u32 {match} flowid 1:1")
            yield
        finally:
            tc(f"tc qdisc del {device} root")

    def doorway(self, path, source, target, port):
        """A Unix socket at `path`, whose callers reach a port of `target` from `source`."""
        listener = self.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))
        self.callback(listener.shutdown, socket.SHUT_RDWR)

        def accept():
            with contextlib.suppress(OSError):
                while True:
                    _spawn(relay, listener.accept()[0])

        def relay(near):
            address = self[target].address
            with near, contextlib.suppress(OSError), self[source].connect(address, port) as far:
                far.settimeout(None)
                back = _spawn(_pump, far, near)
                _pump(near, far)
                back.join()

        _spawn(accept)
        return str(path)

    def _plug_in(self, host):
        # Small bursts, so that a slowed link's short queue has room for them.
        far_end = f"name eth0 address {host.mac} gso_max_segs 8 netns {host.path}"
        self._switch.run(f"ip link add name {host.port} up master switch type veth peer {far_end}")
        host.run(f"ip address add {host.address}/24 dev eth0")
        host.run("ip link set dev eth0 up")
        host.run("ip link set dev lo up")


def _spawn(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def _pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
