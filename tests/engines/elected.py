"""A running fleet on two control planes and a three-member etcd, for tests of failover."""

import contextlib
import secrets
import signal
import sys

import grpc

from kvrelay.client import connect
from tests.engines.answers import STREAMED, ask, assert_equal, greedy, token_ids
from tests.engines.checks import TRANSFERRED, assert_pulled, decode_counters
from tests.engines.fleet import metrics
from tests.engines.processes import eventually
from tests.engines.traps import Traffic
from tests.etcd import running_etcd
from tests.project.tools import run

TOKENS = 700


class Planes:
    def __init__(self, fleet, etcd):
        self.etcd = etcd
        self._fleet = fleet
        self.by_address = {
            address: fleet.control_plane(address, f"control-{n}", ["--store", etcd.url()])
            for n, address in enumerate(fleet.addresses)
        }

    def is_standby(self, address):
        with connect(address) as client:
            try:
                client.status()
            except grpc.RpcError as error:
                return "stands by" in error.details()
        return False

    def settle(self):
        """Wait for a leader that all follow, and a standby. Returns the leader's status."""

        def settled():
            self._fleet.wait_ready()
            status = self._fleet.admin.status()
            assert not status.store_problem
            assert all(map(self.is_standby, self.by_address.keys() - {status.leader}))
            return status

        for process in [*self.etcd.members, *self.by_address.values()]:
            if process.popen.poll() is not None:
                process.start()
        self.etcd.wait_ready()
        return eventually(settled)

    def close(self):
        for process in self.by_address.values():
            process.close()


@contextlib.contextmanager
def elected(fleet, folder, **etcd_options):
    """The fleet must have a spare address. Its store is copied, as an operator would do it."""
    alone, admin = fleet.control, fleet.admin
    admin.update_policy(admin.policy(), "max_attempts")
    with running_etcd(folder, size=3, **etcd_options) as etcd:
        alone.signal(signal.SIGTERM)
        run(sys.executable, "-m", "kvrelay_cli", "store", "copy", fleet.store, etcd.url())
        try:
            with (
                contextlib.closing(Planes(fleet, etcd)) as planes,
                connect(fleet.addresses, timeout=60) as fleet.admin,
            ):
                fleet.control = None
                yield planes
        finally:
            fleet.control, fleet.admin = alone, admin
            alone.start()


def is_paired(answer):
    return answer.headers["x-kvrelay-mode"] == "disaggregated"


@contextlib.contextmanager
def under_load(fleet, plain):
    """Every request gets plain vLLM's answer, and every one that is paired is pulled whole."""
    body = greedy(token_ids(TOKENS, "failover"), 10, **STREAMED)
    expected, before = ask(plain.http, body), decode_counters(fleet)
    gateways = [instance.http for instance in fleet.instances.values()]

    def one(n):
        answer = ask(gateways[n % len(gateways)], body | {"cache_salt": secrets.token_hex(8)})
        assert_equal(answer, expected)
        return answer

    def all_were_pulled():
        paired = sum(map(is_paired, traffic.results))
        assert (decode_counters(fleet) - before)[TRANSFERRED] == paired * TOKENS

    with Traffic(one) as traffic:
        assert_disaggregating(fleet, traffic)
        yield traffic
    eventually(all_were_pulled, timeout=20)


def assert_disaggregating(fleet, traffic):
    for answer in traffic.wait_for_more(8)[4:]:
        assert_pulled(fleet.transfer(answer), TOKENS)


def wait_for_term_after(fleet, term):
    def followed():
        for instance in fleet.instances.values():
            assert metrics(instance.http)["kvrelay_sidecar_term"] > term
        assert len(fleet.records()) == len(fleet.instances)

    eventually(followed, interval=0.2)
