"""How the sidecar combines the operator's connectors with its own."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_core.errors import SetupError
from kvrelay_sidecar.engine import command

EXTRA = "kv_connector_extra_config"
OURS = json.loads(ConnectorConfig().kv_transfer_config())
LMCACHE = {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both", EXTRA: {}}
SERVER = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry"]


def offloading(size=4 << 30, name="OffloadingConnector", role="kv_producer", **extra):
    return {"kv_connector": name, "kv_role": role, EXTRA: {"cpu_bytes_to_use": size, **extra}}


def multi(*children, **extra):
    return {"kv_connector": "MultiConnector", EXTRA: {"connectors": list(children), **extra}}


def own(config):
    return f"--kv-transfer-config {shlex.quote(json.dumps(config))}"


def launch(arguments, program=SERVER):
    """The operator's words that vLLM gets, and its one --kv-transfer-config."""
    words = [*program, *shlex.split(arguments)]
    argv = command.plan_launch(words, Path("engine.sock"), ConnectorConfig()).argv
    config = json.loads(argv[argv.index("--kv-transfer-config") + 1])
    return argv[len(program) : argv.index("--uds")], config


def combined(*siblings):
    return OURS | {"kv_connector": "MultiConnector", EXTRA: {"connectors": [OURS, *siblings]}}


@pytest.mark.parametrize(
    ("arguments", "siblings"),
    [
        ("--kv-offloading-size 4", [offloading()]),
        ("--kv_offloading_size=0.5 --kv-offloading-backend native", [offloading(1 << 29)]),
        ("--kv-offloading-size 4 --kv_offloading_backend=lmcache", [LMCACHE]),
        (own(offloading(role="kv_both")), [offloading()]),
        (own(offloading()).replace(" ", "=", 1).replace("-config", "_config", 1), [offloading()]),
        (own(offloading()).replace(str(4 << 30), "4G"), [offloading()]),
        (own(multi(offloading(), multi(LMCACHE))), [offloading(), LMCACHE]),
        (f"{own(LMCACHE)} --kv-offloading-size 4", [offloading(), LMCACHE]),
        (f"{own({EXTRA: {'block_size': 64}})} --kv-offloading-size 4", [offloading(block_size=64)]),
        (
            "--kv-transfer-config.kv_connector OffloadingConnector "
            f"--kv_transfer_config.{EXTRA}.cpu_bytes_to_use=2.5g "
            f"--kv-transfer-config.{EXTRA}.names+ a,b --kv-transfer-config.{EXTRA}.names+ 8k",
            [offloading(2_500_000_000, names=["a", "b", "8k"])],
        ),
    ],
)
def test_each_way_of_asking_for_a_tier_puts_it_after_kvrelay(arguments, siblings):
    passed, config = launch(f"--model m {arguments} -tp 2")
    assert (passed, config) == (["--model", "m", "-tp", "2"], combined(*siblings))


def test_without_a_tier_there_is_no_multi_connector():
    assert launch("--kv-offloading-size None --kv-offloading-backend lmcache") == ([], OURS)


def test_vllms_switch_for_its_simpler_offloading_is_followed(monkeypatch):
    monkeypatch.setenv("VLLM_USE_SIMPLE_KV_OFFLOAD", "1")
    simple = offloading(name="SimpleCPUOffloadConnector")
    assert launch("--kv-offloading-size 4")[1] == combined(simple)


@pytest.mark.parametrize("config", [offloading(), multi(offloading())])
def test_an_engine_id_goes_where_vllm_makes_it_unique_to_each_rank(config):
    named = {"engine_id": "e"}
    assert launch(own(config | named))[1] == combined(offloading()) | named


def test_a_config_file_is_read_and_the_command_overrides_it(tmp_path):
    lines = ["kv_offloading_size: 8", "kv-transfer-config:", f"  {EXTRA}:", "    async_init: true"]
    (file := tmp_path / "vllm.yaml").write_text("\r\n".join(lines), encoding="utf-8-sig")
    for more, size in (("", 8 << 30), ("--kv-offloading-size 4", 4 << 30)):
        passed, config = launch(f"--config {file} {more}")
        assert passed == ["--config", str(file), "--kv-offloading-size", "None"]
        assert config == combined(offloading(size, async_init=True))

    file.write_text(f"kv-transfer-config: '{json.dumps(LMCACHE)}'")
    assert launch(f"--config {file}") == (["--config", str(file)], combined(LMCACHE))
    file.write_text("kv-transfer-config.kv_connector: OffloadingConnector")
    with pytest.raises(SetupError, match="as one mapping"):
        launch(f"--config {file}")


def test_a_wrapper_scripts_own_config_is_not_read():
    passed, config = launch("start.py --config missing --kv-offloading-size 4", [sys.executable])
    assert (passed, config) == (["start.py", "--config", "missing"], combined(offloading()))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (own({"kv_connector": "NixlConnector"}), "with NixlConnector: it moves KV between"),
        (own(multi(LMCACHE, {"kv_connector": "MooncakeConnector"})), "with MooncakeConnector"),
        ("--kv-transfer-config.kv_connector LMCacheConnectorV1", "Use LMCacheMPConnector"),
        (own(OURS), "with KvRelayConnector: the sidecar adds it"),
        (own(offloading(sync_load_budget_bytes=1)), "OffloadingConnector with sync_load_budget"),
        (own(offloading(name="MooncakeStoreConnector", load_async=False)), "load_async off"),
        (own(offloading(secondary_tiers=[{"type": "p2p"}])), "with a p2p tier"),
        (own(multi(LMCACHE, load_policy="range_aware")), "with a load_policy"),
        (own(LMCACHE | {"enable_kv_checksum": True}), "with enable_kv_checksum"),
        (own(LMCACHE | {"kv_load_failure_policy": "fail"}), "kv_load_failure_policy"),
        (own(multi(offloading(), offloading())), "two of OffloadingConnector"),
        (own(multi(offloading())) + " --kv-offloading-size 4", "two of OffloadingConnector"),
        (own({"kv_role": "kv_both"}), "names no kv_connector"),
        (own({"kv_connector": "MultiConnector"}), "lacks connectors"),
        (own(multi("OffloadingConnector")), "must be JSON objects"),
        (own([]), "must be a JSON object"),
        ("--kv-transfer-config {kv_connector}", "is not JSON"),
        ("--kv-offloading-size 4GB", "--kv-offloading-size: invalid gibibytes value: '4GB'"),
        ("--kv-offloading-size 0", "invalid gibibytes"),
        ("--kv-offloading-size --enforce-eager", "--kv-offloading-size needs a value"),
        ("--kv-offloading-size 4 --kv-offloading-backend disk", "invalid choice: 'disk'"),
    ],
)
def test_what_is_unsafe_or_malformed_is_refused_by_name(arguments, named):
    with pytest.raises(SetupError, match=named):
        launch(arguments)
