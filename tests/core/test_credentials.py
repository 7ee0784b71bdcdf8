from unittest.mock import Mock

import pytest

from kvrelay_core import reloading
from kvrelay_core.credentials import TLS_FILES, ClusterCredentials, MutualTls, Token
from kvrelay_core.errors import SetupError
from tests.certificates import issue_certificates


def test_a_token_admits_only_itself():
    token = Token("sesame")
    assert token.admits_bearer(dict(token.metadata)["authorization"])
    assert token.admits_bearer("bearer sesame")
    for wrong in ("", "sesame", "Basic sesame", "Bearer sesam", "Bearer sésame", "Bearer \udcff"):
        assert not token.admits_bearer(wrong)


def test_an_empty_token_guards_nothing():
    assert Token().admits_bearer("")
    assert Token().metadata == ()
    assert not ClusterCredentials()


def test_a_token_stays_out_of_reprs():
    assert "sesame" not in repr(ClusterCredentials(Token("sesame")))


def test_a_token_file_may_have_an_editors_marks(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("\ufeffsesame\r\n")
    monkeypatch.setenv("SECRET_FILE", str(tmp_path / "token"))
    assert Token.from_env("SECRET").value == "sesame"


def test_a_token_follows_its_file_and_keeps_the_last_good_one(tmp_path, monkeypatch, caplog):
    (file := tmp_path / "token").write_text("old\n")
    monkeypatch.setenv("SECRET_FILE", str(file))
    token = Token.from_env("SECRET")

    def state():
        return token.value, [word for word in ("old", "new", "") if token.admits(word)]

    for text, expected in [
        ("old\r\nnew\r\n", ("old", ["old", "new"])),
        ("new\n\nold\n", ("new", ["old", "new"])),
        ("new", ("new", ["new"])),
        ("", ("new", ["new"])),
        ("open sesame", ("new", ["new"])),
    ]:
        file.write_text(text)
        assert state() == expected
    file.unlink()
    assert state() == ("new", ["new"])
    assert caplog.text.count("stays in force") == 3 and "sesame" not in caplog.text


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"SECRET": "sesame", "SECRET_FILE": "empty"}, "choose one"),
        ({"SECRET_FILE": "empty"}, "is empty"),
        ({"SECRET_FILE": "missing"}, "cannot read missing"),
        ({"SECRET": "open sesame"}, "printable ASCII"),
    ],
)
def test_a_bad_token_is_refused_without_being_shown(tmp_path, monkeypatch, env, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").write_text("\n")
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=cause) as refusal:
        Token.from_env("SECRET")
    assert "sesame" not in str(refusal.value)


def test_mutual_tls_needs_three_files_that_load(tmp_path, monkeypatch):
    tls = issue_certificates(tmp_path)
    cert, key, ca = TLS_FILES
    assert MutualTls.from_env() is None
    monkeypatch.setenv(cert, str(tls.cert))
    with pytest.raises(SetupError, match=f"also needs {key} and {ca}"):
        MutualTls.from_env()
    monkeypatch.setenv(ca, str(tls.ca))
    monkeypatch.setenv(key, str(tls.ca))
    with pytest.raises(SetupError, match="cannot load"):
        MutualTls.from_env()
    monkeypatch.setenv(key, str(tls.key))
    assert MutualTls.from_env() == tls


def test_files_that_could_not_be_used_are_tried_again_though_they_have_not_changed(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(reloading, "RETRY_SECONDS", -1)
    value = reloading.Reloading([tmp_path / "file"], Mock(side_effect=[1, SetupError("early"), 2]))
    assert value() == 1
    (tmp_path / "file").touch()
    assert [value(), value(), value()] == [1, 2, 2]
