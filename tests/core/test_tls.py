import asyncio
import ssl

import pytest
from cryptography.x509.oid import ExtendedKeyUsageOID as Usage

from kvrelay_core.errors import SetupError
from kvrelay_core.tls import TlsFiles
from tests.certificates import Authority
from tests.project.tools import program, run


async def echoes(server_context, client_context):
    async def echo(reader, writer):
        writer.write(await reader.read(1))
        writer.close()

    async with await asyncio.start_server(echo, "127.0.0.1", 0, ssl=server_context) as server:
        try:
            address = server.sockets[0].getsockname()
            reader, writer = await asyncio.open_connection(*address, ssl=client_context)
            writer.write(b"!")
            try:
                return await reader.read() == b"!"
            finally:
                writer.close()
        except OSError:
            return False


async def test_contexts_follow_their_files(tmp_path):
    ours, theirs = Authority(), Authority()
    server = ours.issue(tmp_path / "server", ["127.0.0.1"]).server_context()
    client = ours.issue(tmp_path / "client", ["127.0.0.1"]).client_context()
    assert await echoes(server, client)
    files = theirs.issue(tmp_path / "server", ["127.0.0.1"])
    assert not await echoes(server, client)
    theirs.issue(tmp_path / "client", ["127.0.0.1"])
    assert await echoes(server, client)
    files.key.write_text("half of a key")
    assert await echoes(server, client)


@pytest.mark.parametrize("usages", [(), [Usage.CLIENT_AUTH], [Usage.SERVER_AUTH]])
def test_an_expired_certificate_is_named_whatever_it_is_for(tmp_path, usages):
    Authority().issue(tmp_path, ["127.0.0.1"], usages=usages).check_dates()
    expired = Authority().issue(tmp_path, ["127.0.0.1"], usages=usages, days=-1)
    with pytest.raises(SetupError, match=f"{expired.cert}.* has expired"):
        expired.check_dates()


@pytest.mark.slow
async def test_an_authority_from_plain_openssl_is_accepted_as_on_python_3_13(tmp_path, monkeypatch):
    def strict(*arguments, **options):
        context = lenient(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    lenient = ssl.create_default_context
    monkeypatch.setattr(ssl, "create_default_context", strict)
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for line in (
        f"req -x509 {new_key} -subj /CN=ca -keyout ca.key -out ca.pem",
        f"req {new_key} -subj /CN=a -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out a.csr",
        "x509 -req -in a.csr -CA ca.pem -CAkey ca.key -copy_extensions copy -out cert.pem",
    ):
        run(program("openssl"), *line.split(), cwd=tmp_path)
    files = TlsFiles(tmp_path / "cert.pem", tmp_path / "key.pem", tmp_path / "ca.pem")
    assert not await echoes(files.server_context(ssl.CERT_NONE), strict(cafile=files.ca))
    assert await echoes(files.server_context(), files.client_context())
