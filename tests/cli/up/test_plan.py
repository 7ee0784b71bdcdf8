import socket
from dataclasses import replace

import pytest

from kvrelay_cli.up import plan
from kvrelay_cli.up.pool import pool_options
from kvrelay_cli.up.vllm_build import CPU_DEFAULTS, EngineDefaults
from kvrelay_core.errors import SetupError

OPTIONS = plan.Options("m", 2, 2, 0, 0, None, None, prefill_args=("--p",), decode_args=("--d",))


def test_the_sidecar_on_the_port_comes_last_and_each_role_has_its_arguments(tmp_path):
    addresses = plan.Addresses.claim(0, 0)
    parts = plan.ClusterPlan(OPTIONS, addresses, tmp_path).sidecars()
    assert [part.name for part in parts] == ["prefill-0", "prefill-1", "decode-1", "decode-0"]
    assert [part.arguments[-1] for part in parts] == ["--p", "--p", "--d", "--d"]
    assert [p.name for p in parts if f"--listen={addresses.clients}" in p.arguments] == ["decode-0"]


def test_policy_flags_reach_the_control_plane_only_when_given(tmp_path):
    addresses = plan.Addresses.claim(0, 0)
    plain = plan.ClusterPlan(OPTIONS, addresses, tmp_path).control().arguments
    options = replace(OPTIONS, overlap="none", min_remote_tokens=0)
    flagged = plan.ClusterPlan(options, addresses, tmp_path).control().arguments
    assert flagged == (*plain, "--overlap=none", "--min-remote-tokens=0")


def test_the_page_moves_when_its_port_is_taken():
    free = plan.Addresses.claim(0, 0)
    with socket.create_server(("127.0.0.1", free.page.port)):
        assert plan.Addresses.claim(0, free.control.port).page != free.page


def test_one_port_cannot_serve_twice():
    with pytest.raises(SetupError, match="both 9000"):
        plan.Addresses.claim(9000, 9000)


def test_the_user_overrides_the_cpu_defaults(monkeypatch):
    given = ["--no-enforce-eager", "--max_num_batched_tokens=64"]
    assert CPU_DEFAULTS.arguments(given) == ["--dtype", "float32", *given]
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    monkeypatch.delenv("VLLM_TARGET_DEVICE", raising=False)
    env = plan.environment(CPU_DEFAULTS)
    assert (env["OMP_NUM_THREADS"], env["VLLM_TARGET_DEVICE"]) == ("8", "cpu")


def test_children_inherit_credentials_and_policy_but_no_addresses(monkeypatch):
    inherited = {"KVRELAY_CLUSTER_TOKEN", "KVRELAY_QUEUE_TIMEOUT"}
    withheld = {"KVRELAY_CONTROL", "KVRELAY_PEER_LISTEN", "KVRELAY_ENGINE_URL"}
    for name in inherited | withheld:
        monkeypatch.setenv(name, "1")
    assert plan.environment(EngineDefaults()).keys() & (inherited | withheld) == inherited


def test_a_pool_makes_every_engine_eager_on_any_build(tmp_path):
    options = replace(OPTIONS, pool=pool_options(2, [], [], 1, "request"))
    parts = plan.ClusterPlan(options, plan.Addresses.claim(0, 0), tmp_path)
    for part in parts.sidecars():
        assert {"--remote-experts", "--enforce-eager"} <= set(part.arguments)
    assert [part.name for part in parts.ffn_workers()] == ["ffn-0", "ffn-1"]
