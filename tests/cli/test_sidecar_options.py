import pytest
from typer.testing import CliRunner

from kvrelay_cli.main import app
from kvrelay_core.address import Address


@pytest.fixture
def config_of(monkeypatch):
    def config_of(line):
        configs = []
        monkeypatch.setattr("kvrelay_sidecar.sidecar.run", configs.append)
        monkeypatch.setattr("kvrelay_cli.sidecar.set_up_logging", lambda _: None)
        result = CliRunner().invoke(app, ["sidecar", "--role=both", *line.split()])
        assert configs, (result.output, result.exception)
        return configs[0]

    return config_of


def test_vllms_host_and_port_say_where_clients_connect_unless_listen_does(config_of, caplog):
    engine = "-- vllm serve m --host :: --port 81"
    assert config_of(engine).listen == Address("::", 81)
    assert not caplog.text
    assert config_of(f"--listen 127.0.0.1:8000 {engine}").listen == Address("127.0.0.1", 8000)
    assert "overrides the engine's --host and --port" in caplog.text


def test_durations_and_addresses_are_read_alike_by_every_option(config_of):
    config = config_of(
        "--control http://a:1,HTTPS://b:2/ --idle-timeout 10m50s --drain-timeout 1h "
        "--write-timeout 1.5 -- vllm serve m"
    )
    assert config.control == (Address("a", 1), Address("b", 2))
    assert (config.idle_timeout, config.drain_timeout, config.write_timeout) == (650, 3600, 1.5)
