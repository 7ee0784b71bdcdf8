"""A throwaway certificate authority for tests of mutual TLS."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kvrelay_core.credentials import MutualTls


class Authority:
    def __init__(self):
        self._key = ec.generate_private_key(ec.SECP256R1())
        authority = x509.BasicConstraints(ca=True, path_length=0)
        signs_only = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
        self.pem = _certificate("authority", self._key, self._key, authority, signs_only)

    def issue(self, folder, addresses, names=(), common_name="member", days=1, usages=()):
        """A member's files in `folder`, good for these IP addresses and host names alone."""
        key = ec.generate_private_key(ec.SECP256R1())
        hosts = [x509.IPAddress(ipaddress.ip_address(address)) for address in addresses]
        subjects = x509.SubjectAlternativeName([*map(x509.DNSName, names), *hosts])

        limits = [x509.ExtendedKeyUsage(usages)] if usages else []

        folder.mkdir(parents=True, exist_ok=True)
        tls = MutualTls(folder / "cert.pem", folder / "key.pem", folder / "ca.pem")
        tls.ca.write_bytes(self.pem)
        tls.cert.write_bytes(
            _certificate(common_name, key, self._key, subjects, *limits, days=days)
        )
        tls.key.write_bytes(
            key.private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.PKCS8,
                serialization.NoEncryption(),
            )
        )
        return tls


def issue_certificates(folder):
    """A new authority in `folder`, and one member's certificate for the loopback addresses."""
    return Authority().issue(folder, ["127.0.0.1", "::1"], ["localhost"])


def _certificate(name, key, ca_key, *extensions, days=1):
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string("CN=authority"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={name}" if name else "O=kvrelay"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=2),
        not_valid_after=now + timedelta(days=days),
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=True)
    for identifier in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
    ):
        builder = builder.add_extension(identifier, critical=False)
    return builder.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
