"""Two prefill and two decode instances of the tiny model, shared by every test in this folder."""

import contextlib

import pytest

from tests.engines import miswiring, sabotage
from tests.engines.fleet import Engine, Fleet
from tests.engines.models import tiny_args, tiny_model


@pytest.fixture(scope="package")
def plain(tmp_path_factory):
    log = tmp_path_factory.mktemp("plain") / "plain.log"
    with contextlib.closing(Engine(log, tiny_model(), tiny_args())) as engine:
        yield engine


@pytest.fixture(scope="package")
def running_fleet(tmp_path_factory, plain):
    with contextlib.closing(Fleet(tmp_path_factory.mktemp("fleet"), spare=True)) as fleet:
        for name in ("prefill-0", "prefill-1", "decode-0", "decode-1"):
            env = sabotage.engine_env(fleet.folder, name)
            if name == "decode-1":  # It is like the others, except while a test has it `miswired`.
                env |= miswiring.engine_env(fleet.folder)
            fleet.serve(name, tiny_model(), [*tiny_args(), *sabotage.ENGINE_ARGS], env=env)
        fleet.wait_ready()
        plain.wait_ready()
        yield fleet


@pytest.fixture
def fleet(running_fleet):
    # One test's broken links must not steer the next test's pairing.
    with running_fleet.policy(link_failure_threshold=1000):
        yield running_fleet
    running_fleet.assert_clean()
