"""A new strategy takes one file, and one line in the registry."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import kvrelay_controlplane
from kvrelay.v1.admin_pb2 import Strategy
from kvrelay.v1.connector_pb2 import PoolUsage
from kvrelay_controlplane.base.policy import STRATEGIES, Policy, PolicyError
from kvrelay_controlplane.planning import strategies
from kvrelay_core.names import words
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario

TOY = """
from kvrelay_controlplane.planning.strategies import Strategy


class HighestNumber(Strategy):
    label = "highest number"

    def order(self, phase, instance, account, slowdown):
        return 100 - int(instance.id[1:])

    def score(self, request, phase, candidate):
        return -int(candidate.instance.id[1:])


STRATEGY = HighestNumber()
"""


@pytest.fixture
def toy(tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(TOY)
    monkeypatch.setattr(strategies, "__path__", [*strategies.__path__, str(tmp_path)])
    monkeypatch.setitem(STRATEGIES, "toy", 999)
    yield 999
    sys.modules.pop(f"{strategies.__name__}.toy", None)


def test_every_file_is_registered_under_a_number_of_its_own():
    files = {path.stem for path in Path(strategies.__file__).parent.glob("[!_]*.py")}
    assert files == set(STRATEGIES)
    assert len(set(STRATEGIES.values())) == len(STRATEGIES)
    assert words(Strategy.DESCRIPTOR).items() <= STRATEGIES.items()


def test_an_unregistered_strategy_is_refused():
    with pytest.raises(PolicyError, match="strategy must be one of lowest_cost, least_loaded"):
        Policy(strategy=999)


@pytest.mark.parametrize("size", [3, 20], ids=["all are scored", "a shortlist is"])
def test_it_chooses_pairs_replacements_and_single_engines(toy, size):
    s, last = Scenario("g", *(f"{role}{n}" for role in "pd" for n in range(size))), size - 1
    assert s.pair("before").prefill == "p0"
    s.cluster.set_policy(s.now, replace(s.cluster.policy, strategy=toy))

    leg = s.pulling()
    assert (leg.prefill, s.record(leg).decode) == (f"p{last}", f"d{last}")
    assert s.record(leg).attempts[0].choice.startswith(f"highest number: p{last} ")
    s.say(f"d{last}", m.pull_failed(leg))
    assert s.record(leg).prefill == f"p{last - 1}"
    assert s.say("g", m.ask("short", 10)) == [f"g: short on d{last} alone (short_prompt)"]


def test_a_shortlist_follows_the_free_blocks_that_engines_report(toy, tmp_path):
    by_room = TOY.replace("100 - int(instance.id[1:])", "1000 - instance.free_blocks")
    by_room = by_room.replace("-int(candidate.instance.id[1:])", "-candidate.instance.free_blocks")
    (tmp_path / "toy.py").write_text(by_room)
    names = [f"{role}{n}" for role in "pd" for n in range(20)]
    s = Scenario("g", *names, strategy=toy)
    for roomiest in ("1", "19"):
        for name in names:
            s.say(name, PoolUsage(free_blocks=900 if name[1:] == roomiest else 100))
        record = s.record(s.pair(f"r{roomiest}"))
        assert (record.prefill, record.decode) == (f"p{roomiest}", f"d{roomiest}")


@pytest.mark.slow
def test_the_commands_know_it_by_name(tmp_path):
    package = tmp_path / "kvrelay_controlplane"
    shutil.copytree(Path(kvrelay_controlplane.__file__).parent, package)
    (package / "planning/strategies/toy.py").write_text(TOY)
    policy, opening = package / "base/policy.py", "STRATEGIES: dict[str, int] = {"
    policy.write_text(policy.read_text().replace(opening, opening + '"toy": 999,'))
    paths = [str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    kvrelay = sys.executable, "-m", "kvrelay_cli"
    flags = "--listen=127.0.0.1:0", f"--store=sqlite:///{tmp_path}/control.db", "--strategy=toy"

    with subprocess.Popen(
        [*kvrelay, "control", *flags], env=env, stderr=subprocess.PIPE, text=True
    ) as control:
        try:
            line = next(line for line in control.stderr if "listening on" in line)
            address = re.search(r"listening on (\S+),", line)[1]

            def strategy_after(*words):
                command = *kvrelay, "policy", *words, "--json", f"--control={address}"
                return json.loads(subprocess.check_output(command, env=env))["strategy"]

            assert strategy_after("get") == "toy"
            assert strategy_after("set", "strategy=least_loaded") == "least_loaded"
            assert strategy_after("set", "strategy=toy") == "toy"
        finally:
            control.kill()
