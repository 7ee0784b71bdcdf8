"""Processes that a test or a benchmark starts, and therefore stops."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import time
from functools import partial

import psutil

_given_ports = set()


def free_port(count=1):
    """The first of `count` ports in a row. They are below the ephemeral range, so that they stay
    free while their owner restarts."""
    while True:
        first = random.SystemRandom().randrange(15000, 32000)
        ports = range(first, first + count)
        with contextlib.suppress(OSError):
            for port in ports:
                with socket.socket() as sock:
                    sock.bind(("127.0.0.1", port))
            if _given_ports.isdisjoint(ports):
                _given_ports.update(ports)
                return first


def eventually(check, timeout=60, interval=0.05):
    """Call `check` until its assertions hold, and return what it returns."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return check()
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(interval)


def family(pid):
    """A process and all of its descendants."""
    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def cpu_seconds(processes):
    return sum(process.cpu_times().user + process.cpu_times().system for process in processes)


def send(processes, signum):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signum)


def freeze(processes):
    """Returns once every thread has stopped. On a busy machine a process goes on answering for a
    while after SIGSTOP, until the thread that takes the signal gets a core."""

    def stopped(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            assert psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)

    send(processes, signal.SIGSTOP)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for thread in process.threads():
                eventually(partial(stopped, thread.id), interval=0.001)


@contextlib.contextmanager
def frozen(processes):
    try:
        freeze(processes)
        yield
    finally:
        send(processes, signal.SIGCONT)


@contextlib.contextmanager
def killed(process):
    """A `Process`, which starts again afterwards."""
    process.signal(signal.SIGKILL)
    try:
        yield
    finally:
        process.start()


class Process:
    """`python -m ARGS`, with its output in `log`. It can be started again after it has ended."""

    launcher = (sys.executable, "-m")

    def __init__(self, args, log, env):
        self.args = [str(arg) for arg in args]
        self.log = log
        self._env = {**os.environ, **env}
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self.popen = subprocess.Popen(
                [*self.launcher, *self.args],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def check_running(self):
        if self.popen.poll() is not None:
            raise RuntimeError(f"{self.log.stem} has exited:\n{self.log.read_text()[-4000:]}")

    def signal(self, signum, timeout=120):
        """Send a signal to this process alone, and return its exit code."""
        self.popen.send_signal(signum)
        return self.popen.wait(timeout)

    def close(self):
        if self.popen.poll() is None:
            members = family(self.popen.pid)
            send(members, signal.SIGCONT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.signal(signal.SIGINT, timeout=3)
            send(members, signal.SIGKILL)
            self.popen.wait()
