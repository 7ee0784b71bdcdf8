"""The manual's links, commands, examples and tables, checked against the code."""

import json
import os
import re
import shlex
import sys
from itertools import takewhile

import pytest
import typer

from kvrelay_cli.admin import Exit
from kvrelay_cli.main import app
from kvrelay_cli.output import as_json
from kvrelay_controlplane.base.policy import Policy
from kvrelay_core.engine_config import ConnectorConfig
from tests.cli.processes import KVRELAY, answers, free_addresses, running
from tests.project.tools import ROOT, program, run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
# The program's name starts a command, or follows `kubectl exec POD --` or `compose exec SERVICE`.
COMMAND = re.compile(
    r"(?:^|[|;&]| -- |compose exec \S+) *(?:\w+=\S+ +)*(?:\S*/)?kvrelay (.*)", re.MULTILINE
)


def page(name):
    return (ROOT / "docs" / name).read_text()


def links(path):
    """Each relative link of a page, as the file and the anchor that it names."""
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", path.read_text()))
    for target in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose):
        name, _, anchor = target.partition("#")
        yield (path.parent / name).resolve() if name else path, anchor


def anchors(path):
    """As GitHub derives them from headings."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(text):
    """The arguments of each `kvrelay` command in the text's shell blocks."""
    for language, block in BLOCK.findall(text):
        if language in ("", "sh", "bash"):
            for line in COMMAND.findall(block.replace("\\\n", " ")):
                words = shlex.shlex(line, posix=True, punctuation_chars=True)
                words.whitespace_split = True
                yield list(takewhile(lambda word: not re.fullmatch(r"[|;&<>]+", word), words))


@pytest.fixture(scope="module")
def refusal():
    """Why the real CLI would refuse some arguments, or None. It runs no command."""
    root = typer.main.get_command(app)

    def parse(arguments):
        command, arguments = root, list(arguments)
        while arguments and arguments[0] in getattr(command, "commands", ()):
            command = command.commands[arguments.pop(0)]
        if hasattr(command, "commands"):
            return f"no such command: {arguments[:1]}"
        try:
            command.make_context("kvrelay", arguments)
        except typer.TyperException as error:
            return error.format_message()
        return None

    return parse


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_every_link_resolves(path):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(path)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) - {file for file, _ in links(readme)} == set()


def test_every_command_parses(refusal):
    shown = [(path.name, command) for path in PAGES for command in commands(path.read_text())]
    assert {"up", "control", "sidecar", "ffn", "transfers"} <= {command[0] for _, command in shown}
    assert [(name, command, why) for name, command in shown if (why := refusal(command))] == []


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (".venv/bin/kvrelay up --prefil 2  # a comment", "--prefil"),
        ("A=1 \\\nkvrelay sidecar --id a \\\n  --role cook -- vllm serve M &", "cook"),
        ("docker compose exec control kvrelay instances lost", "lost"),
        ("kubectl exec pod -- kvrelay transfers get | head", "Missing argument"),
    ],
)
def test_a_wrong_command_is_noticed(refusal, line, complaint):
    (command,) = commands(f"```sh\n{line}\n```\n")
    assert complaint in refusal(command)


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    folder = tmp_path_factory.mktemp("control")
    addresses = free_addresses()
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
    table = dict(
        re.findall(r"^\| `(\w+)` \| (?:`([\w.]+)`|empty) \|", page("operations.md"), re.MULTILINE)
    )
    assert table == {k: str(v).lower() for k, v in as_json(Policy().to_proto()).items()}


def test_every_exit_code_is_listed():
    listed = re.findall(r"^\| (\d+) \|", page("cli.md"), re.MULTILINE)
    assert set(map(int, listed)) == {0, *Exit, 130}


def test_the_attach_example_with_a_tier_is_what_a_sidecar_would_pass():
    shown = json.loads(re.search(r"--kv-transfer-config '(.*?)'", page("tiers.md"), re.S)[1])
    ours, *siblings = shown["kv_connector_extra_config"]["connectors"]
    config = ConnectorConfig.parse(ours["kv_connector_extra_config"])
    assert json.loads(config.kv_transfer_config(siblings)) == shown


def test_the_attach_example_is_what_a_sidecar_would_pass():
    shown = json.loads(re.search(r"--kv-transfer-config '(.*?)'", page("deployment.md"), re.S)[1])
    config = ConnectorConfig.parse(shown["kv_connector_extra_config"])
    ours = json.loads(config.kv_transfer_config())
    assert ours | {"kv_connector_extra_config": None} == shown | {"kv_connector_extra_config": None}
