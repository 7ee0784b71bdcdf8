"""What holds for every store, and for a copy between any two."""

from dataclasses import asdict

import pytest
from typer.testing import CliRunner

from kvrelay.v1.admin_pb2 import STRATEGY_LEAST_LOADED
from kvrelay_cli.main import app
from kvrelay_controlplane.base.policy import Policy
from kvrelay_controlplane.fleet.instance import Decision, Hold
from kvrelay_controlplane.shell.store import open_store
from kvrelay_controlplane.shell.store.base import Saved
from kvrelay_core.errors import SetupError
from tests.controlplane.store.samples import IN_FORMAT_1, NOTHING, fill

KINDS = ["sqlite", pytest.param("etcd", marks=pytest.mark.slow)]


def new_url(request, kind, name):
    if kind == "sqlite":
        return f"sqlite:///{request.getfixturevalue('tmp_path') / 'new folder?' / name}.db"
    return request.getfixturevalue("etcd").url(request.getfixturevalue("prefix") + name)


@pytest.fixture(params=KINDS)
def url(request):
    return new_url(request, request.param, "")


@pytest.fixture(params=KINDS)
def other_url(request):
    return new_url(request, request.param, "-other")


def copy(source, target):
    return CliRunner().invoke(app, ["store", "copy", source, target], catch_exceptions=False).output


def test_a_new_store_is_empty(url):
    assert open_store(url).read() == NOTHING
    assert open_store(url).campaign("a:1").load() == NOTHING


def test_the_next_leader_finds_the_last_value_of_everything(url):
    fill(open_store(url), Saved({"d0": Decision(Hold.EVICT)}, {"max_queued": 9}))
    fill(open_store(url), IN_FORMAT_1)
    assert open_store(url).read() == IN_FORMAT_1
    assert open_store(url).campaign("b:1").load() == IN_FORMAT_1


def test_a_policy_change_leaves_the_other_fields_alone(url):
    fill(open_store(url), IN_FORMAT_1)
    found = fill(open_store(url), Saved({}, {"max_attempts": 2})).read()
    assert found == Saved(IN_FORMAT_1.decisions, IN_FORMAT_1.policy | {"max_attempts": 2})


def test_every_field_of_the_policy_keeps_its_value_and_type(url):
    policy = asdict(Policy(strategy=STRATEGY_LEAST_LOADED, rebalance=True, rebalance_interval=7.5))
    found = fill(open_store(url), Saved({}, policy)).read().policy
    assert {n: (v, type(v)) for n, v in found.items()} == {
        n: (v, type(v)) for n, v in policy.items()
    }


def test_any_printable_id_is_just_a_name(url):
    names = ["a/dp1", "a/", "../leader", "policy/checksum", "'; --", "größe 解码", "x" * 256]
    saved = Saved(dict.fromkeys(names, Decision(Hold.DRAIN)), {})
    assert fill(open_store(url), saved).read() == saved


def test_a_tenure_is_renewed_between_writes(url):
    tenure = open_store(url).campaign("a:1")
    tenure.load()
    for attempts in (1, 2):
        tenure.renew()
        tenure.save_policy({"max_attempts": attempts})
    assert tenure.load().policy == {"max_attempts": 2}


def test_a_copy_brings_everything_and_leaves_the_target_free_to_lead(url, other_url):
    fill(open_store(url), IN_FORMAT_1)
    assert copy(url, other_url) == "copied: instances 2, policy fields 4\n"
    assert open_store(other_url).campaign("a:1").load() == open_store(url).read() == IN_FORMAT_1


def test_a_copy_that_was_cut_short_is_finished_by_another(url, other_url):
    fill(open_store(url), IN_FORMAT_1)
    fill(open_store(other_url), Saved({"p0": IN_FORMAT_1.decisions["p0"]}, IN_FORMAT_1.policy))
    copy(url, other_url)
    assert open_store(other_url).read() == IN_FORMAT_1


def test_a_copy_overwrites_nothing(url, other_url):
    fill(open_store(url), IN_FORMAT_1)
    there = Saved({"d9": Decision(Hold.DRAIN)}, {"max_queued": 4})
    fill(open_store(other_url), there)
    with pytest.raises(SetupError, match=r"other values \('d9', 'max_queued'\)"):
        copy(url, other_url)
    assert open_store(other_url).campaign("a:1").load() == there


def test_a_mistyped_source_is_an_error_and_makes_no_file(url, other_url, tmp_path):
    with pytest.raises(SetupError, match="holds nothing"):
        copy(url, other_url)
    assert not list(tmp_path.iterdir())
