"""What holds for every store, and for a copy between any two."""

from dataclasses import asdict

import pytest
from typer.testing import CliRunner

from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1.admin_pb2 import STRATEGY_LEAST_LOADED
from kvrelay_cli.main import app
from kvrelay_controlplane.base.policy import Policy
from kvrelay_controlplane.fleet.instance import Decision, Hold
from kvrelay_controlplane.shell.store import open_store
from kvrelay_controlplane.shell.store.base import Saved
from kvrelay_core.errors import SetupError
from tests.controlplane.shell.store.samples import FROM_A_LATER_RELEASE, IN_FORMAT_1, NOTHING, fill
from tests.controlplane.wire import control_plane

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


def test_a_session_is_renewed_between_writes(url):
    session = open_store(url).campaign("a:1")
    session.load()
    for attempts in (1, 2):
        session.renew()
        session.save_policy({"max_attempts": attempts})
    assert session.load().policy == {"max_attempts": 2}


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


async def test_a_later_releases_policy_is_logged_unused_and_kept(url, caplog):
    store = fill(open_store(url), FROM_A_LATER_RELEASE)
    async with control_plane(None, store=store) as plane:
        change = pb.UpdatePolicyRequest(
            policy={"max_attempts": 2}, update_mask={"paths": ["max_attempts"]}
        )
        policy = (await plane.admin.UpdatePolicy(change)).policy
    assert (policy.max_queued, policy.strategy) == (3, Policy().to_proto().strategy)
    for entry in ('colour={"hue":[1,0.5]}', "limit=null", "strategy=99"):
        assert caplog.text.count(entry) == 1
    assert store.read().policy == {"max_queued": 3, "max_attempts": 2}
    assert store.read().unknown_policy == FROM_A_LATER_RELEASE.unknown_policy


def test_setting_a_field_replaces_a_later_releases_value(url):
    fill(open_store(url), FROM_A_LATER_RELEASE)
    found = fill(open_store(url), Saved({}, {"strategy": STRATEGY_LEAST_LOADED})).read()
    assert found.policy["strategy"] == STRATEGY_LEAST_LOADED
    assert found.unknown_policy.keys() == {"colour", "limit"}


def test_a_copy_brings_a_later_releases_policy_and_can_be_repeated(url, other_url):
    fill(open_store(url), FROM_A_LATER_RELEASE)
    for _ in range(2):
        assert copy(url, other_url) == "copied: instances 0, policy fields 4\n"
        assert open_store(other_url).read() == FROM_A_LATER_RELEASE


def test_a_copy_overwrites_nothing_of_a_later_release(url, other_url):
    fill(open_store(url), Saved({}, {"max_queued": 3, "strategy": STRATEGY_LEAST_LOADED}))
    fill(open_store(other_url), FROM_A_LATER_RELEASE)
    with pytest.raises(SetupError, match=r"other values \('colour', 'limit', 'strategy'\)"):
        copy(url, other_url)
    assert open_store(other_url).read() == FROM_A_LATER_RELEASE


def test_a_mistyped_source_is_an_error_and_makes_no_file(url, other_url, tmp_path):
    with pytest.raises(SetupError, match="holds nothing"):
        copy(url, other_url)
    assert not list(tmp_path.iterdir())
