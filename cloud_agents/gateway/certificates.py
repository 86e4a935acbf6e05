"""A standing pool's own authority, and the certificate that it signs for the gateway."""

import ipaddress
import secrets
import ssl
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from cloud_agents.errors import ConfigError
from cloud_agents.pool.http import AUTHORITY_NAME, POOL_NAME
from cloud_agents.system.files import write_secret

AUTHORITY, AUTHORITY_WITH_KEY, SERVER = "authority.crt", "authority.pem", "server.pem"
# Tokens hold the authority, so no clock decides its dates. The gateway renews its own as it runs.
ALWAYS = datetime(1970, 1, 2, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
SERVER_LIFE, SLOW_CLOCK = timedelta(days=90), timedelta(days=30)
PEM = serialization.Encoding.PEM


def authority(folder: Path) -> str:
    """Return the authority's certificate. Its key and its name are made once."""
    key, earlier = _load(folder) if (folder / AUTHORITY_WITH_KEY).exists() else (_new_key(), None)
    if earlier is None or earlier.not_valid_before_utc > datetime.now(UTC):
        uses = dict.fromkeys(["digital_signature", "content_commitment", "key_encipherment"], False)
        uses |= dict.fromkeys(["data_encipherment", "key_agreement", "encipher_only"], False)
        signs = x509.KeyUsage(key_cert_sign=True, crl_sign=True, decipher_only=False, **uses)
        name = earlier.subject if earlier else _name(f"{AUTHORITY_NAME} {secrets.token_hex(4)}")
        extensions = [x509.BasicConstraints(ca=True, path_length=0), signs]
        _make(folder / AUTHORITY_WITH_KEY, key, name, ALWAYS, extensions)
    text = _load(folder)[1].public_bytes(PEM).decode()
    (folder / AUTHORITY).write_text(text, "ascii")
    return text


def issue(folder: Path, hosts: Sequence[str]) -> Path:
    """Write a new certificate. Agents ask for the pool's fixed name, and other tools for a host."""
    signer, issuer = _load(folder)
    names = [_alternative(host) for host in dict.fromkeys([POOL_NAME, *hosts]) if host.isascii()]
    extensions = [
        x509.SubjectAlternativeName(names),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ]
    dates = datetime.now(UTC) - SLOW_CLOCK, datetime.now(UTC) + SERVER_LIFE
    _make(
        folder / SERVER, _new_key(), _name(POOL_NAME), dates, extensions, (signer, issuer.subject)
    )
    return folder / SERVER


def server_context(certificate: Path, key: Path | None = None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise ConfigError(
            f"cannot use the certificate {certificate}: {error.strerror or error}. "
            "Give it and its key as PEM files, without a passphrase."
        ) from None
    return context


def _alternative(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _make(
    path: Path,
    key: ec.EllipticCurvePrivateKey,
    subject: x509.Name,
    dates: tuple[datetime, datetime],
    extensions: Sequence[x509.ExtensionType],
    signed_by: tuple[ec.EllipticCurvePrivateKey, x509.Name] | None = None,
) -> None:
    """Write a key and its certificate. An authority signs its own, with critical extensions."""
    signer, issuer = signed_by or (key, subject)
    public = key.public_key()
    made = x509.CertificateBuilder(
        issuer, subject, public, x509.random_serial_number(), *dates
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
    for extension in extensions:
        made = made.add_extension(extension, critical=signed_by is None)
    secret = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_secret(path, (secret + made.sign(signer, hashes.SHA256()).public_bytes(PEM)).decode())


def _load(folder: Path) -> tuple[ec.EllipticCurvePrivateKey, x509.Certificate]:
    both = (path := folder / AUTHORITY_WITH_KEY).read_bytes()
    try:
        key = serialization.load_pem_private_key(both, None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        return key, x509.load_pem_x509_certificate(both)
    except ValueError:
        raise ConfigError(
            f"{path} is damaged. Put a good copy there, or delete it and invite all machines anew."
        ) from None
