"""Stands in for the kubelet: a rendered pod's command and environment, with its files on disk."""

import base64
import os
import re
import secrets
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import typer

from kvrelay_cli.main import app
from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_sidecar import listeners
from kvrelay_sidecar.engine import command as engine_command
from tests.certificates import issue_certificates
from tests.project.helm_chart import of_kind, rendered

POD_IP = "192.0.2.7"
KVRELAY = typer.main.get_command(app)


def expand(text, env):
    """Kubernetes' rule: $$ is $, and $(NAME) is that variable if there is one."""
    return re.sub(r"\$\$|\$\((.*?)\)", lambda m: "$" if m[0] == "$$" else env.get(m[1], m[0]), text)


class Release:
    def __init__(self, objects, folder):
        self.objects = objects
        self.folder = folder
        self._users = issue_certificates(folder / "users")
        self._secrets = {
            secret["metadata"]["name"]: {k: base64.b64decode(v) for k, v in secret["data"].items()}
            for secret in of_kind(objects, "Secret")
        }
        self.pods = {
            workload["metadata"]["labels"]["app.kubernetes.io/component"]: Pod(self, workload)
            for workload in of_kind(objects, "StatefulSet")
        }

    def secret(self, name, key):
        """From the chart's own Secrets, or else as a user would have filled one in."""
        if name in self._secrets:
            return self._secrets[name][key]
        if key == "tenants.yaml":
            return b"search: {keys: [the-search-key]}"
        pem = {"tls.crt": self._users.cert, "tls.key": self._users.key, "ca.crt": self._users.ca}
        return pem[key].read_bytes() if key in pem else secrets.token_hex().encode()


class Pod:
    """A StatefulSet's first pod. Paths on its credentials and its store are moved to a folder."""

    def __init__(self, release, workload):
        self.workload = workload
        self.name = f"{workload['metadata']['name']}-0"
        self.labels = workload["spec"]["template"]["metadata"]["labels"]
        self.spec = workload["spec"]["template"]["spec"]
        (self.container,) = self.spec["containers"]
        self.ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        self.folder = release.folder / self.name
        self._mounts = dict(self._mount(release))
        fields = {"metadata.name": self.name, "status.podIP": POD_IP, "spec.nodeName": "node"}
        self.env = {}
        for variable in self.container["env"]:
            assert variable["name"] not in self.env
            if source := variable.get("valueFrom"):
                self.env[variable["name"]] = fields[source["fieldRef"]["fieldPath"]]
            else:
                self.env[variable["name"]] = self._resolve(variable["value"])
        self.argv = list(map(self._resolve, self.container["command"] + self.container["args"]))

    def _mount(self, release):
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            if mount["name"] in ("credentials", "store"):
                (folder := self.folder / mount["name"]).mkdir(parents=True)
                for source in volumes[mount["name"]].get("projected", {}).get("sources", ()):
                    for item in source["secret"]["items"]:
                        content = release.secret(source["secret"]["name"], item["key"])
                        (folder / item["path"]).write_bytes(content)
                yield mount["mountPath"], str(folder)

    def _resolve(self, text):
        text = expand(text, self.env)
        for inside, outside in self._mounts.items():
            text = text.replace(inside, outside)
        return text


class _WatchedEnvironment(dict):
    def __init__(self, variables):
        super().__init__(variables)
        self.read = set()

    def get(self, name, default=None):
        self.read.add(name)
        return super().get(name, default)

    def __getitem__(self, name):
        self.read.add(name)
        return super().__getitem__(name)


def configure(argv, env):
    """Run the real command up to where it would listen, and give the configuration that it made.

    It fails if the command refuses anything, or if nothing reads one of the KVRELAY_ variables.
    """
    assert argv[0] == "kvrelay"
    watched = _WatchedEnvironment(env)
    made = []

    run = made.append
    # The worker's own module imports torch.
    worker = SimpleNamespace(WorkerConfig=SimpleNamespace, run=run)
    with (
        mock.patch("kvrelay_controlplane.shell.server.run", run),
        mock.patch("kvrelay_sidecar.sidecar.run", run),
        pytest.MonkeyPatch.context() as patch,
        # It looks up the control plane's name.
        mock.patch("kvrelay_core.address._own_host"),
        mock.patch("kvrelay_core.telemetry.set_up_logging"),
        mock.patch("kvrelay_cli.sidecar.set_up_logging"),
        mock.patch("kvrelay_cli.ffn.set_up_logging"),
        mock.patch.object(os, "environ", watched),
    ):
        patch.setitem(sys.modules, "kvrelay_experts.worker.process", worker)
        KVRELAY.main(argv[1:], "kvrelay", standalone_mode=False)
        (config,) = made
        if argv[1] == "control":
            KVRELAY.commands["status"].make_context("status", [])  # As under `kubectl exec`.
        elif argv[1] == "sidecar":
            listeners.check_exposures(config)
            engine_command.parallelism(config.engine_command).check(config.ranks, "its")
            engine_command.plan_launch(config.engine_command, "engine.sock", ConnectorConfig())
    unread = {name for name in env if name.startswith("KVRELAY_")} - watched.read
    assert not unread, f"nothing reads {unread}"
    return config


def configured(name, folder):
    """The release with that set of values. Each pod has its command's `config`."""
    release = Release(rendered(name), folder)
    for pod in release.pods.values():
        pod.config = configure(pod.argv, pod.env)
    return release
