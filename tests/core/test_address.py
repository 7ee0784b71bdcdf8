import socket

import pytest

from kvrelay_core.address import Address, advertised, check_exposure, listen, parse_host
from kvrelay_core.errors import SetupError


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [("a.example:80", "a.example", 80), ("[::1]:0", "::1", 0), ("0.0.0.0:65535", "0.0.0.0", 65535)],
)
def test_an_address_reads_as_it_prints(text, host, port):
    assert Address.parse(text) == Address(host, port)
    assert str(Address(host, port)) == text


@pytest.mark.parametrize("text", ["http://a:80", " HTTPS://a:80/ ", "grpc://a:80", "a:80\r"])
def test_an_address_may_be_typed_as_a_url(text):
    assert Address.parse(text) == Address("a", 80)


def test_a_host_to_advertise_has_no_port():
    assert [parse_host(text) for text in ("http://a/", "::1", "[::1]")] == ["a", "::1", "::1"]
    for text in ("a:80", "[::1]:80", "http://a:80"):
        with pytest.raises(SetupError, match="a host alone"):
            parse_host(text)


@pytest.mark.parametrize(
    "text", ["", "host", "http://h", "h:1/v1", ":80", "h:", "h:65536", "h:-1", "h:²", "::1:80"]
)
def test_a_bad_address_is_quoted(text):
    with pytest.raises(SetupError, match=repr(text)):
        Address.parse(text)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.8.8", "::1", "localhost"])
def test_loopback_needs_no_credential(host):
    assert Address(host, 1).is_loopback
    check_exposure("it", Address(host, 1), guarded=False, insecure=False, fix="set X")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "localhost.example"])
def test_any_other_host_needs_a_credential_or_consent(host):
    address = Address(host, 1)
    check_exposure("it", address, guarded=True, insecure=False, fix="set X")
    check_exposure("it", address, guarded=False, insecure=True, fix="set X")
    with pytest.raises(SetupError, match="set X, or pass --insecure"):
        check_exposure("it", address, guarded=False, insecure=False, fix="set X")


@pytest.mark.parametrize(
    ("bound", "name", "host"),
    [
        ("127.0.0.2", "", "127.0.0.2"),
        ("127.0.0.2", "a.example", "a.example"),
        ("::", "[2001:db8::1]", "2001:db8::1"),
        ("0.0.0.0", "", socket.gethostname()),
    ],
    ids=["bound", "named", "bracketed", "wildcard"],
)
def test_what_a_listener_advertises(bound, name, host):
    """A route over loopback says nothing of how other hosts reach this one."""
    towards = [Address("127.0.0.1", 7070)]
    assert advertised(Address(bound, 80), name, towards=towards) == Address(host, 80)


def test_a_taken_port_is_named():
    with listen("first", Address("127.0.0.1", 0)) as sock:
        taken = Address(*sock.getsockname())
        with pytest.raises(SetupError, match=f"^second cannot listen on {taken}: .* in use$"):
            listen("second", taken)
