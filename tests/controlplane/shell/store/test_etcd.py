"""What only a store in etcd does: terms, fencing, several members, TLS and passwords."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest
from cryptography.x509.oid import ExtendedKeyUsageOID as Usage

from kvrelay_controlplane.fleet.instance import Decision, Hold
from kvrelay_controlplane.shell.store import open_store
from kvrelay_controlplane.shell.store.base import Deposed, InDoubt, Saved, StoreError
from kvrelay_controlplane.shell.store.copying import copy
from kvrelay_controlplane.shell.store.etcd_members import CA, CERT, KEY, PASSWORD, USER, Members
from kvrelay_core.errors import SetupError
from tests.certificates import Authority, issue_certificates
from tests.controlplane.shell.store.samples import IN_FORMAT_1, NOTHING, fill
from tests.engines.processes import eventually, family, frozen
from tests.etcd import Etcd, running_etcd

pytestmark = pytest.mark.slow

FORMAT_1 = {
    "format": "1",
    "term": "41",
    "decisions/d0": '{"hold":"drain","role":3}',
    "decisions/p0": '{"hold":"evict","role":0}',
    "policy/overlap": "2",
    "policy/stall_timeout": "7.5",
    "policy/checksum": "true",
    "policy/max_queued": "3",
}
DRAIN = Decision(Hold.DRAIN)


@pytest.fixture
def store(etcd, prefix):
    return open_store(etcd.url(prefix))


def won(store, address):
    def campaign():
        session = store.campaign(address)
        assert not isinstance(session, str)
        return session

    return eventually(campaign)


def test_keys_of_the_first_format_still_open(etcd, prefix, store):
    for name, value in FORMAT_1.items():
        etcd.ctl("put", f"/{prefix}/{name}", value)
    session = store.campaign("a:1")
    assert (session.term, session.load()) == (42, IN_FORMAT_1)


def test_of_many_candidates_one_wins_and_the_others_are_told_who(etcd, prefix, store):
    def campaign(number):
        return open_store(etcd.url(prefix)).campaign(f"c{number}:1")

    with ThreadPoolExecutor(8) as threads:
        outcomes = list(threads.map(campaign, range(8)))
    [winner] = [n for n, outcome in enumerate(outcomes) if not isinstance(outcome, str)]
    assert store.campaign("late:1") == f"c{winner}:1"


def test_each_term_exceeds_the_last_and_any_that_was_heard_of(store):
    terms = []
    for heard in (0, 0, 70, 3):
        terms.append((session := store.campaign("a:1", heard)).term)
        session.resign()
    assert terms == [1, 2, 71, 72]


def test_a_leader_whose_lease_has_lapsed_writes_nothing(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("kvrelay_controlplane.shell.store.etcd.LEASE_SECONDS", 2)
        old = store.campaign("a:1")
    new = won(store, "b:1")
    assert new.term == old.term + 1
    for call in (old.renew, lambda: old.save_decision("d0", DRAIN)):
        with pytest.raises(Deposed):
            call()
    old.resign()
    new.renew()
    assert store.read() == NOTHING


def test_deleting_the_leader_key_deposes_the_leader(etcd, prefix, store):
    session = store.campaign("a:1")
    etcd.ctl("del", f"/{prefix}/leader")
    with pytest.raises(Deposed):
        session.renew()


@pytest.fixture
def stuck_write(store, monkeypatch):
    """A session whose drain of d0 got no answer, and the function that delivers it after all."""
    session, deliveries, call = store.campaign("a:1"), [], Members.call

    def hold_back(*arguments):
        deliveries.append(lambda: call(*arguments))
        raise StoreError("timed out")

    with monkeypatch.context() as patch, pytest.raises(InDoubt):
        patch.setattr(Members, "call", hold_back)
        session.save_decision("d0", DRAIN)
    session.renew()
    return session, *deliveries


def test_a_write_that_lands_late_ends_the_session_so_that_it_is_loaded(store, stuck_write):
    session, deliver = stuck_write
    deliver()
    with pytest.raises(Deposed):
        session.renew()
    assert store.read().decisions == {"d0": DRAIN}


def test_a_write_that_lands_late_cannot_undo_a_later_one(store, stuck_write):
    session, deliver = stuck_write
    session.save_decision("d0", Decision())
    deliver()
    session.renew()
    assert store.read().decisions == {"d0": Decision()}


def test_a_write_that_is_repeated_after_a_lost_answer_counts_as_done(store, monkeypatch):
    session, call = store.campaign("a:1"), Members.call
    monkeypatch.setattr(Members, "call", lambda *arguments: [call(*arguments), call(*arguments)][1])
    session.save_decision("d0", DRAIN)
    session.renew()
    assert store.read().decisions == {"d0": DRAIN}


@pytest.mark.parametrize(
    ("name", "value", "says"),
    [
        ("format", "2", "has format 2"),
        ("term", "soon", "is damaged"),
        ("leader", "me", "is damaged"),
        ("decisions/d0", '{"hold": "maybe"}', "is damaged"),
        ("policy/colour", "not JSON", "is damaged"),
    ],
)
def test_damaged_or_newer_keys_are_refused_and_untouched(etcd, prefix, store, name, value, says):
    etcd.ctl("put", f"/{prefix}/{name}", value)
    with pytest.raises(SetupError, match=says):
        store.campaign("a:1")
    assert etcd.ctl("get", "--prefix", f"/{prefix}/") == f"/{prefix}/{name}\n{value}\n"


def test_a_copy_keeps_out_of_a_store_that_has_a_leader(store, tmp_path):
    source = fill(open_store(f"sqlite:///{tmp_path}/control.db"), IN_FORMAT_1)
    store.campaign("a:1")
    with pytest.raises(SetupError, match=r"a control plane \(a:1\) leads"):
        copy(source, store)
    assert store.read() == NOTHING


def test_a_copy_may_be_larger_than_one_transaction(store, tmp_path):
    saved = Saved({f"d{number}": DRAIN for number in range(150)}, {})
    copy(fill(open_store(f"sqlite:///{tmp_path}/control.db"), saved), store)
    assert store.read() == saved


def test_a_member_that_is_frozen_or_dead_is_passed_over(tmp_path, prefix):
    with running_etcd(tmp_path, size=3) as etcd:
        leader = etcd.raft_leader()
        etcd.members.sort(key=lambda member: member is leader)
        store, first = open_store(etcd.url(prefix)), etcd.members[0]
        with frozen(family(first.popen.pid)):
            fill(store, IN_FORMAT_1)
        first.signal(signal.SIGKILL)
        assert open_store(etcd.url(prefix)).read() == IN_FORMAT_1
    with pytest.raises(StoreError, match=f"no member .*{first.address}: cannot be reached"):
        store.read()


def test_tls_and_a_password_are_used_and_each_mistake_is_named(tmp_path, monkeypatch):
    authority = Authority()
    server = authority.issue(tmp_path / "server", ["127.0.0.1"])
    client = authority.issue(tmp_path / "client", ["127.0.0.1"], common_name="")
    stranger = issue_certificates(tmp_path / "stranger")
    (tmp_path / "password").write_text("sesame\n")
    right = {CA: client.ca, CERT: client.cert, KEY: client.key, USER: "kvrelay"}
    right[f"{PASSWORD}_FILE"] = tmp_path / "password"

    def opened(prefix="", url="", **changes):
        with monkeypatch.context() as patch:
            for name, value in (right | changes).items():
                patch.setenv(name, str(value))
            return open_store(url or etcd.url(prefix))

    with running_etcd(tmp_path, tls=server) as etcd:
        etcd.ctl("user", "add", "root:root")
        etcd.ctl("user", "add", "kvrelay:sesame")
        etcd.ctl("role", "add", "kvrelay")
        etcd.ctl("role", "grant-permission", "kvrelay", "--prefix", "readwrite", "/kvrelay/")
        etcd.ctl("user", "grant-role", "kvrelay", "kvrelay")
        etcd.ctl("auth", "enable")
        store = fill(opened(), IN_FORMAT_1)
        # This voids the token that the store holds.
        change = ("--user=root:root", "user", "passwd", "kvrelay", "--interactive=false")
        etcd.ctl(*change, said="sesame")
        assert store.campaign("a:1").load() == IN_FORMAT_1

        for changes, says in [
            ({f"{PASSWORD}_FILE": "", PASSWORD: "guess"}, "authentication failed"),
            ({f"{PASSWORD}_FILE": "", USER: ""}, "user name is empty"),
            ({"prefix": "not-ours"}, "permission denied"),
            ({CA: stranger.ca}, "TLS failed"),
            ({CERT: server.cert, KEY: server.key}, "CommonName"),
        ]:
            with pytest.raises(SetupError, match=says) as refusal:
                opened(**changes).read()
            assert "sesame" not in str(refusal.value)

        down_too = etcd.url().replace("//", "//127.0.0.1:1,")
        with pytest.raises(SetupError, match="authentication failed"):
            opened(url=down_too, **{f"{PASSWORD}_FILE": "", PASSWORD: "guess"}).read()


def test_a_server_certificate_without_client_usage_is_named(tmp_path, monkeypatch):
    authority = Authority()
    server = authority.issue(tmp_path / "server", ["127.0.0.1"], usages=[Usage.SERVER_AUTH])
    client = authority.issue(tmp_path / "client", ["127.0.0.1"], common_name="")
    for name, path in {CA: client.ca, CERT: client.cert, KEY: client.key}.items():
        monkeypatch.setenv(name, str(path))

    def is_named():
        with pytest.raises(StoreError) as refusal:
            open_store(etcd.url()).read()
        assert "needs the usage clientAuth" in str(refusal.value)

    with closing(Etcd(tmp_path, tls=server)) as etcd:
        eventually(is_named, timeout=20)


def test_a_port_that_speaks_only_grpc_is_named():
    """That is what --listen-client-urls become beside --listen-client-http-urls."""
    with ThreadPoolExecutor(1) as threads:
        port = (server := grpc.server(threads)).add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            with pytest.raises(StoreError, match="--listen-client-http-urls"):
                open_store(f"etcd://127.0.0.1:{port}").read()
        finally:
            server.stop(None)


def test_a_full_etcd_is_noticed_without_a_change(tmp_path):
    with running_etcd(tmp_path, more_flags=["--quota-backend-bytes=300000"]) as etcd:
        session = won(open_store(etcd.url()), "a:1")
        assert session.why_full() == ""
        with pytest.raises(StoreError, match="space exceeded"):
            for _ in range(1000):
                session.renew()
                session.save_policy({"model_objectives": "x" * 50_000})
        assert "etcd is full" in session.why_full()


def test_a_proxy_that_hangs_up_is_an_outage_and_not_a_refusal(tmp_path, monkeypatch):
    def hang_up():
        with proxy.accept()[0] as connection:
            connection.recv(1 << 16)

    monkeypatch.setenv(CA, str(issue_certificates(tmp_path).ca))
    with socket.create_server(("127.0.0.1", 0)) as proxy, ThreadPoolExecutor() as threads:
        proxy.settimeout(10)
        threads.submit(hang_up)
        with pytest.raises(StoreError, match="cannot be reached") as outage:
            open_store(f"etcd://127.0.0.1:{proxy.getsockname()[1]}").read()
    assert not isinstance(outage.value, SetupError)


@pytest.mark.parametrize(
    ("url", "env", "says"),
    [
        ("etcd://", {}, "not HOST:PORT"),
        ("etcd://a:1,b/x", {}, "'b' is not HOST:PORT"),
        ("etcd://me:sesame@a:1", {}, "takes no credentials"),
        ("etcd://a:1", {USER: "me"}, f"also needs {PASSWORD}"),
        ("etcd://a:1", {CERT: "c", KEY: "k"}, f"also needs {CA}"),
        ("etcd://a:1", {CA: "missing.pem"}, "cannot load .*missing.pem"),
    ],
)
def test_a_bad_set_up_is_explained(url, env, says, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=says) as refusal:
        open_store(url)
    assert "sesame" not in str(refusal.value)
