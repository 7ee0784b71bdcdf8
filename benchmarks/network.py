"""A private network whose loopback can be slowed down. It needs iproute2, and not root."""

import multiprocessing
import os
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from ctypes import CDLL, get_errno
from pathlib import Path

import psutil

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000


def in_private_network(function, *args):
    """Call `function` in a process that has a network namespace of its own."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_enter) as process:
        return process.submit(function, *args).result()


def limit_loopback(rate):
    """Only ever called inside `in_private_network`."""
    _run(f"tc qdisc replace dev lo root tbf rate {rate} burst 256kb latency 20ms")


def free_loopback():
    """Only ever called inside `in_private_network`."""
    _run("tc qdisc replace dev lo root noqueue")


def loopback_bytes():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def _enter():
    uid, gid = os.getuid(), os.getgid()
    if CDLL(None, use_errno=True).unshare(_CLONE_NEWNET | (_CLONE_NEWUSER if uid else 0)):
        raise OSError(get_errno(), "cannot make a network namespace: try as root")
    if uid:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
        Path("/proc/self/gid_map").write_text(f"0 {gid} 1")
    _run("ip link set lo mtu 9000 up")


def _run(command):
    name, *args = command.split()
    program = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    if not program:
        raise FileNotFoundError(f"{name} is missing: install iproute2")
    subprocess.run([program, *args], check=True)
