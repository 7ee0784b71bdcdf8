"""A throwaway certificate authority for tests of mutual TLS."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kvrelay_core.credentials import MutualTls


def issue_certificates(folder):
    """A new authority in `folder`, and one member's certificate for the loopback addresses."""
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    hosts = [x509.IPAddress(ipaddress.ip_address(host)) for host in ("127.0.0.1", "::1")]
    names = x509.SubjectAlternativeName([x509.DNSName("localhost"), *hosts])
    signs_only = x509.KeyUsage(*[False] * 5, True, *[False] * 3)

    folder.mkdir(parents=True, exist_ok=True)
    tls = MutualTls(folder / "cert.pem", folder / "key.pem", folder / "ca.pem")
    authority = x509.BasicConstraints(ca=True, path_length=0)
    tls.ca.write_bytes(_certificate("authority", ca_key, ca_key, authority, signs_only))
    tls.cert.write_bytes(_certificate("member", key, ca_key, names))
    tls.key.write_bytes(
        key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
    )
    return tls


def _certificate(name, key, ca_key, *extensions):
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string("CN=authority"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=1),
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=True)
    for identifier in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
    ):
        builder = builder.add_extension(identifier, critical=False)
    return builder.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
