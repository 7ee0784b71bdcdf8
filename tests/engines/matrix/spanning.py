"""A fleet whose engines each span two hosts, which are network namespaces."""

import contextlib

from tests.engines.fleet import Engine
from tests.engines.matrix.spread import HOSTS, SpreadFleet
from tests.engines.models import tiny_args
from tests.engines.processes import Process
from tests.hosts import Network


class SpanningFleet(SpreadFleet):
    """The instance NAME has its head on the host NAME, and its other node on NAME-1."""

    def __init__(self, folder, network, hosts):
        self.others = {}
        super().__init__(folder, network, hosts)

    def env_on(self, host):
        ours = {"VLLM_HOST_IP": self.network[host].address, "GLOO_SOCKET_IFNAME": "eth0"}
        return super().env_on(host) | ours

    def span(self, name, model, args, flags=()):
        nodes = ["--nnodes", 2, "--master-addr", self.network[name].address, "--node-rank", 0]
        self.serve(name, model, [*args, *nodes], flags)
        self.start_other(name)

    def start_other(self, name):
        """The head's very command, even its --advertise, but for the last word."""
        host, command = f"{name}-1", [*self[name].args[:-1], 1]
        self.others[name] = self.run_on(host, command)

    def run_on(self, host, command):
        with self.network[host].entered():
            return Process(command, self.folder / f"{host}.log", self.env | self.env_on(host))

    def close(self):
        super().close()
        for process in self.others.values():
            process.close()


@contextlib.contextmanager
def spanning(folder, model, *more_hosts):
    """The fleet, with no instance yet, and plain vLLM beside it."""
    hosts = (*HOSTS, *more_hosts)
    with (
        Network(*hosts) as network,
        contextlib.closing(Engine(folder / "plain.log", model, tiny_args())) as plain,
        contextlib.closing(SpanningFleet(folder, network, hosts)) as fleet,
    ):
        yield fleet, plain
