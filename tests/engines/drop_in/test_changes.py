"""Adapters and credentials change under traffic."""

import itertools
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import grpc
import httpx
import pytest

from tests.certificates import Authority
from tests.engines.answers import ask, assert_equal, greedy, token_ids
from tests.engines.checks import COMPUTED, assert_pulled
from tests.engines.drop_in.conftest import TENANTS, issue, key
from tests.engines.models import write_adapter
from tests.engines.processes import eventually

pytestmark = [pytest.mark.engine, pytest.mark.every_release(matrix=True)]

TOKENS, BOTH = 300, ["decode-0", "prefill-0"]
_seeds = itertools.count()


@contextmanager
def traffic(send):
    """Keeps sending fresh prompts. It yields a function that waits for a few more answers."""
    answers, stop = [], threading.Event()

    def keep_sending():
        while not stop.is_set():
            answers.append(send(greedy(token_ids(TOKENS, f"traffic {next(_seeds)}"), 4)))

    def more():
        def has_more():
            assert len(answers) >= wanted or sending.done()

        wanted = len(answers) + 4
        eventually(has_more)
        return answers

    with ThreadPoolExecutor() as threads:
        sending = threads.submit(keep_sending)
        try:
            yield more
        finally:
            stop.set()
        sending.result()


def computed_afresh(fleet, body):
    """The answer to a prompt of which no engine had anything, by vLLM's own counter."""
    before = fleet["prefill-0"].engine_metrics()
    answer = ask(fleet["decode-0"].http, body)
    assert_pulled(fleet.transfer(answer), TOKENS)
    assert (fleet["prefill-0"].engine_metrics() - before)[COMPUTED] == TOKENS
    return answer


def test_new_weights_under_an_old_name_and_path_never_meet_the_old_kv(fleet, tmp_path):
    body = greedy(token_ids(TOKENS, "adapters"), model="tuned")
    assert fleet.admin.load_adapter("tuned", str(write_adapter(tmp_path / "a"))).loaded == BOTH
    old = computed_afresh(fleet, body)
    with traffic(lambda it: ask(fleet["prefill-0"].http, it | {"model": "tuned"})) as more:
        more()
        again = fleet.admin.load_adapter("tuned", str(write_adapter(tmp_path / "a", seed=1)))
        more()
    assert again.loaded == BOTH
    new = computed_afresh(fleet, body)
    fleet.admin.load_adapter("fresh", str(write_adapter(tmp_path / "b", seed=1)))
    assert_equal(new, computed_afresh(fleet, body | {"model": "fresh"}))
    assert new.tokens != old.tokens

    for name in ("tuned", "fresh"):
        assert not fleet.admin.unload_adapter(name).loaded
    assert fleet["decode-0"].http.post("/v1/completions", json=body).status_code == 404


def test_a_bad_adapter_changes_nothing_and_a_restarted_engine_is_ready_with_the_good(
    fleet, tmp_path
):
    body = greedy(token_ids(TOKENS, "restart"), model="kept")
    good = fleet.admin.load_adapter("kept", str(write_adapter(tmp_path / "a"))).adapter
    (config := tmp_path / "a/adapter_config.json").rename(tmp_path / "aside")
    for path, says in ((tmp_path / ("x" * 300), "cannot read"), (tmp_path / "a", "adapter")):
        with pytest.raises(grpc.RpcError, match=f"nothing was changed.*{says}"):
            fleet.admin.load_adapter("kept", str(path))
    (tmp_path / "aside").rename(config)
    assert [(it.adapter, it.loaded) for it in fleet.admin.adapters()] == [(good, BOTH)]
    fleet["prefill-0"].kill_engine()
    fleet.wait_ready()
    assert [(it.adapter, it.loaded) for it in fleet.admin.adapters()] == [(good, BOTH)]
    computed_afresh(fleet, body)
    cards = fleet["decode-0"].http.get("/v1/models").json()["data"]
    assert (cards[-1]["id"], cards[-1]["root"]) == ("kept", good.path)
    fleet.admin.unload_adapter("kept")


def test_rotating_every_credential_fails_no_request_and_never_stops_disaggregation(fleet, tmp_path):
    def send(body):
        """On a new connection, which only trusts what clients have been told to."""
        verify = ssl.create_default_context(cadata=told["trust"].decode())
        with httpx.Client(
            base_url=fleet["prefill-0"].url,
            headers=key(told["key"]),
            verify=verify,
            trust_env=False,
            timeout=240,
        ) as client:
            return ask(client, body)

    def write(tokens, keys, authorities):
        for name, word in (("CLUSTER_TOKEN", "members"), ("ADMIN_TOKEN", "operators")):
            fleet.files[name].write_text("\n".join(word + suffix for suffix in tokens))
        fleet.files["TENANTS"].write_text(f"{TENANTS}rotating: {{keys: [{keys}]}}")
        fleet.tls.ca.write_bytes(b"".join(authority.pem for authority in authorities))

    old, new = fleet.authority, Authority()
    old_admin, old_tls = fleet.connect(fleet.tls), issue(old, tmp_path / "old")
    told = {"trust": old.pem + new.pem, "key": "old"}
    write([""], "old-key", [old])
    with traffic(send) as more:
        more()
        write(["", "2"], "old-key, new-key", [old, new])
        more()
        write(["2", ""], "old-key, new-key", [old, new])
        for files in (fleet.tls, fleet.api_tls):
            issued = issue(new, tmp_path / "new")
            files.key.write_bytes(issued.key.read_bytes())
            more()  # The key does not fit its certificate yet.
            files.cert.write_bytes(issued.cert.read_bytes())
        told = {"trust": new.pem, "key": "new"}
        more()
        write(["2"], "new-key", [new])
        answers = more()
    fleet.api_tls.ca.write_bytes(new.pem)
    fleet.admin.close()
    fleet.admin = fleet.connect(fleet.tls)
    for answer in answers:
        assert_pulled(fleet.transfer(answer), TOKENS)

    assert fleet["decode-0"].http.get("/v1/models", headers=key("old")).status_code == 401
    for stale in (old_admin, fleet.connect(replace(old_tls, ca=fleet.tls.ca))):
        with stale, pytest.raises(grpc.RpcError):
            stale.status()

    # Open connections prove nothing of the new credentials, so have all of them made again.
    fleet["prefill-0"].kill_engine()
    fleet.control.close()
    fleet.control = fleet.control_plane(fleet.address)
    fleet.wait_ready()
    assert_pulled(fleet.transfer(send(greedy(token_ids(TOKENS, "rotated")))), TOKENS)
