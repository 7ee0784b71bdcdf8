"""Moves a running fleet to two control planes on a three-member etcd, and back."""

import contextlib
import signal
import sys

import grpc

from kvrelay.client import connect
from tests.engines.processes import eventually
from tests.etcd import running_etcd
from tests.project.tools import run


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
