"""A real etcd cluster on loopback."""

import contextlib
import signal
import ssl

import httpx

from tests.engines.processes import Process, eventually, family, free_port
from tests.project.tools import program, run


class Member(Process):
    launcher = ()

    def __init__(self, folder, name, peers, flags, scheme):
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"{scheme}://{self.address}"
        command = [program("etcd"), f"--name={name}", f"--data-dir={folder / name}", *flags]
        command += [f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"]
        command += [f"--listen-peer-urls={peers[name]}"]
        command += [f"--initial-advertise-peer-urls={peers[name]}"]
        command += [f"--initial-cluster={','.join(f'{n}={url}' for n, url in peers.items())}"]
        super().__init__(command, folder / f"{name}.log", {})


class Etcd:
    """With `tls`, it serves that certificate and asks clients for one from the same authority.

    Unless it is `durable`, it does not wait for the disk, whose stalls would cost it elections.
    """

    def __init__(self, folder, size=1, tls=None, durable=False, more_flags=()):
        flags, context = [] if durable else ["--unsafe-no-fsync"], ssl.create_default_context()
        if tls:
            flags += [f"--cert-file={tls.cert}", f"--key-file={tls.key}"]
            flags += [f"--trusted-ca-file={tls.ca}", "--client-cert-auth"]
            context = tls.client_context()
        flags += more_flags
        self._tls = tls
        self._http = httpx.Client(verify=context, trust_env=False)
        peers = {f"etcd-{n}": f"http://127.0.0.1:{free_port()}" for n in range(size)}
        scheme = "https" if tls else "http"
        self.members = [Member(folder, name, peers, flags, scheme) for name in peers]

    def url(self, prefix=""):
        return f"etcd://{','.join(member.address for member in self.members)}/{prefix}"

    @property
    def processes(self):
        return [process for member in self.members for process in family(member.popen.pid)]

    def wait_ready(self):
        def healthy(member):
            member.check_running()
            with contextlib.suppress(httpx.TransportError):
                return self._http.get(f"{member.url}/health").json()["health"] == "true"

        def all_healthy():
            assert all(map(healthy, self.members))

        eventually(all_healthy)

    def raft_leader(self):
        def leads(member):
            status = self._http.post(f"{member.url}/v3/maintenance/status", json={}).json()
            return status["header"]["member_id"] == status["leader"]

        return next(filter(leads, self.members))

    def ctl(self, *words, said=""):
        flags, tls = [f"--endpoints={self.members[0].url}"], self._tls
        if tls:
            flags += [f"--cacert={tls.ca}", f"--cert={tls.cert}", f"--key={tls.key}"]
        return run(program("etcdctl"), *flags, *words, input=f"{said}\n")

    def close(self):
        self._http.close()
        for member in self.members:
            member.signal(signal.SIGKILL)


@contextlib.contextmanager
def running_etcd(folder, size=1, **options):
    with contextlib.closing(Etcd(folder, size, **options)) as etcd:
        etcd.wait_ready()
        yield etcd
