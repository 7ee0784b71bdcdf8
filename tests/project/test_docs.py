"""The examples and tables in the operators' pages, checked against the code."""

import json
import os
import re
import sys

import pytest

from kvrelay_cli.admin import Exit
from kvrelay_cli.output import as_json
from kvrelay_cli.up.plan import Addresses
from kvrelay_controlplane.policy import Policy
from kvrelay_core.engine_config import ConnectorConfig
from tests.cli.processes import KVRELAY, answers, running
from tests.project.tools import ROOT, program, run


def page(name):
    return (ROOT / "docs" / name).read_text()


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    folder = tmp_path_factory.mktemp("control")
    addresses = Addresses.claim(0, 0)
    listen = (f"--listen={addresses.control}", f"--http={addresses.page}")
    command = (*KVRELAY, "control", *listen, f"--store=sqlite:///{folder / 'control.db'}")
    with running(command, folder / "control.log", {"KVRELAY_ADMIN_TOKEN": "sesame"}) as process:
        process.wait_for(lambda: answers(f"http://{addresses.page}/health"))
        yield os.environ | {
            "KVRELAY_CONTROL": str(addresses.control),
            "KVRELAY_ADMIN_TOKEN": "sesame",
        }


@pytest.mark.slow
def test_the_python_example_runs(control):
    (example,) = re.findall(r"```python\n(.*?)```", page("operations.md"), re.DOTALL)
    printed = run(sys.executable, "-c", example, env=control)
    assert printed == f"leader: {control['KVRELAY_CONTROL']}\nmin_remote_tokens: 512\n"


@pytest.mark.slow
def test_the_grpcurl_examples_run(control):
    text = page("operations.md").replace("127.0.0.1:7070", control["KVRELAY_CONTROL"])
    token = re.search(r"`(-expand-headers .*?)`", text)[1]
    listing, call = (
        run("sh", "-c", f"{program('grpcurl')} {token} {arguments}", env=control)
        for arguments in re.findall(r"^grpcurl (.*)", text, re.MULTILINE)
    )
    assert "kvrelay.v1.AdminService.DrainInstance" in listing.split()
    assert json.loads(call) == {}


def test_the_policy_table_has_every_field_with_its_default():
    table = dict(re.findall(r"^\| `(\w+)` \| `(\w+)` \|", page("operations.md"), re.MULTILINE))
    assert table == {k: str(v).lower() for k, v in as_json(Policy().to_proto()).items()}


def test_every_exit_code_is_listed():
    listed = re.findall(r"^\| (\d+) \|", page("cli.md"), re.MULTILINE)
    assert set(map(int, listed)) == {0, *Exit, 130}


def test_the_attach_example_is_what_a_sidecar_would_pass():
    shown = json.loads(re.search(r"--kv-transfer-config '(.*?)'", page("deployment.md"), re.S)[1])
    config = ConnectorConfig.parse(shown["kv_connector_extra_config"])
    ours = json.loads(config.kv_transfer_config())
    assert ours | {"kv_connector_extra_config": None} == shown | {"kv_connector_extra_config": None}
