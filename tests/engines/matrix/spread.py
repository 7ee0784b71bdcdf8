"""A fleet with each part on a host of its own, which listens on wildcards."""

import secrets

import grpc

import kvrelay.client
from kvrelay_core.credentials import ADMIN_TOKEN, API_KEY
from tests.certificates import Authority
from tests.engines.fleet import Fleet, http, tls_env

HOSTS = ("control", "prefill", "decode", "client")
CONTROL_PORT, GATEWAY_PORT, PEER_PORT, KV_PORT = 7070, 8000, 8001, 8002


class SpreadFleet(Fleet):
    """There is no cluster token, so only certificates let its members in."""

    def __init__(self, folder, network, hosts=HOSTS):
        self.network = network
        authority = Authority()
        self.tls = {name: authority.issue(folder / name, [network[name].address]) for name in hosts}
        keys = {name: secrets.token_hex(16) for name in (ADMIN_TOKEN, API_KEY)}
        super().__init__(folder, keys, self.tls["client"])

    def start_control(self):
        host, env = self.network["control"], tls_env(self.tls["control"])
        with host.entered():
            process = self.control_plane(f"0.0.0.0:{CONTROL_PORT}", env=env)
        return f"{host.address}:{CONTROL_PORT}", process

    def connect(self, tls):
        options = [
            ("grpc.default_authority", self.network["control"].address),
            ("grpc.max_reconnect_backoff_ms", 1000),
        ]
        target = f"unix:{self._doorway('control', CONTROL_PORT)}"
        channel = grpc.secure_channel(target, tls.grpc_client(), options)
        return kvrelay.client.Client(channel, self.env[ADMIN_TOKEN], timeout=60)

    def serve(self, name, model, args, flags=()):
        """The instance's name is its role and its host."""
        host = self.network[name]
        flags = [*flags, "--listen", f"0.0.0.0:{GATEWAY_PORT}", "--advertise", host.address]
        flags += ["--peer-listen", f"0.0.0.0:{PEER_PORT}", "--kv-listen", f"0.0.0.0:{KV_PORT}"]
        with host.entered():
            instance = super().serve(
                name, model, args, proxied=False, flags=flags, env=self.env_on(name)
            )
        instance.url = f"http://{host.address}:{GATEWAY_PORT}"
        instance.http = http(instance.url, uds=self._doorway(name, GATEWAY_PORT))
        instance.http.headers["authorization"] = f"Bearer {self.env[API_KEY]}"
        return instance

    def env_on(self, host):
        """What a process on that host needs beside the fleet's own environment."""
        return tls_env(self.tls[host])

    def _doorway(self, host, port):
        return self.network.doorway(self.folder / f"{host}.sock", "client", host, port)
