"""Issues the certificates of a TLS folder. Apart from `tls`, since it is slow to import."""

import datetime
import ipaddress
import re
import secrets
from collections.abc import Iterable

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from kvstore.errors import InvalidArgumentError

_LIFETIME = datetime.timedelta(days=3650)
_CLOCK_SKEW = datetime.timedelta(days=1)
_HOST_NAME = re.compile(r"(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*")


def issue(hosts: Iterable[str]) -> dict[str, bytes]:
    """The content of each file of a TLS folder, under a new authority."""
    names = list(dict.fromkeys(_alternative_name(str(host)) for host in hosts))
    if not names:
        raise InvalidArgumentError("a server certificate needs at least one host")

    # Authorities are looked up by name, and one `ca.pem` may list several.
    issuer = _name(f"kvstore {secrets.token_hex(8)}")
    signer = ec.generate_private_key(ec.SECP256R1())
    signs_certificates = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )

    def sign(draft: x509.CertificateBuilder) -> bytes:
        signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
        draft = draft.issuer_name(issuer).add_extension(signed_by, critical=False)
        return draft.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM)

    authority = _draft(issuer, signer, is_authority=True)
    files = {"ca.pem": sign(authority.add_extension(signs_certificates, critical=True))}
    purposes = {
        "server": ExtendedKeyUsageOID.SERVER_AUTH,
        "client": ExtendedKeyUsageOID.CLIENT_AUTH,
    }
    for role, purpose in purposes.items():
        key = ec.generate_private_key(ec.SECP256R1())
        draft = _draft(_name(f"kvstore {role}"), key, is_authority=False)
        draft = draft.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
        if role == "server":
            draft = draft.add_extension(x509.SubjectAlternativeName(names), critical=False)
        files[f"{role}.pem"] = sign(draft)
        files[f"{role}.key"] = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return files


def _draft(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, *, is_authority: bool
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.BasicConstraints(is_authority, path_length=None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _alternative_name(host: str) -> x509.GeneralName:
    text = host.strip().strip("[]").lower().removesuffix(".")
    try:
        return x509.IPAddress(ipaddress.ip_address(text))
    except ValueError:
        if _HOST_NAME.fullmatch(text):
            return x509.DNSName(text)
    raise InvalidArgumentError(f"expected an ASCII host name or an IP address, got {host!r}")
