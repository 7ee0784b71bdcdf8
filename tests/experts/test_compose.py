"""The override, as Compose reads it."""

from kvrelay_core.parallelism import Parallelism
from tests.project.tools import render_compose


def test_the_override_adds_a_whole_pool_of_the_engines_own_model():
    services = render_compose("docker-compose.ffn.yml")["services"]
    ffn = services["ffn"]
    assert ffn["command"][:2] == ["kvrelay", "ffn"] and not ffn.get("ports")
    pool_args = ffn["command"][ffn["command"].index("--") + 1 :]
    assert ffn["deploy"]["replicas"] == Parallelism.of(pool_args).ranks
    assert ffn["healthcheck"]["test"][-1].endswith("/health")
    secrets = {secret["target"] for secret in ffn["secrets"]}
    assert ffn["environment"]["KVRELAY_CLUSTER_TOKEN_FILE"] in secrets and len(secrets) == 1
    for name in ("prefill", "decode"):
        command = services[name]["command"]
        assert "--remote-experts" in command
        assert command[command.index("serve") + 1] == ffn["command"][2]
        assert command[command.index("--dtype") + 1] == pool_args[pool_args.index("--dtype") + 1]
