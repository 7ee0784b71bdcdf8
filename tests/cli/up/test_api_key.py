"""The key in `up`'s printed command, and in the demo's request."""

import subprocess

import pytest

from kvrelay_cli.up.api_key import api_key

VARIABLES = ("KVRELAY_API_KEY", "KVRELAY_API_KEY_FILE", "VLLM_API_KEY")


@pytest.mark.parametrize("variable", VARIABLES)
def test_the_key_is_found_and_a_shell_can_name_it(monkeypatch, tmp_path, variable):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert not api_key().token
    file = tmp_path / "the key"
    file.write_text("secret\n")
    monkeypatch.setenv("VLLM_API_KEY", "outranked")
    monkeypatch.setenv(variable, str(file) if variable.endswith("_FILE") else "secret")
    key = api_key()
    assert key.token.value == "secret"
    assert "secret" not in key.in_shell
    assert subprocess.check_output(["sh", "-c", f'printf %s "{key.in_shell}"']) == b"secret"
