"""The key that every machine of a cluster holds."""

from __future__ import annotations

import datetime
import logging
import os
from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from pydantic import Field

from planner.errors import ConfigError
from planner.spec.files import Record, replacing

logger = logging.getLogger(__name__)

SERVER_NAME = "member.planner.invalid"
"""Membership is what is proved, not a host name: addresses differ with who is asking, and change."""

# A board without a clock battery wakes up in 1970.
_VALID_FROM = datetime.datetime(1960, 1, 1, tzinfo=datetime.timezone.utc)
_VALID_UNTIL = datetime.datetime(9999, 12, 31, 23, 59, 59, tzinfo=datetime.timezone.utc)
_MAX_FILE_BYTES = 2**16


class Credentials(Record):
    """A member's certificate and private key, and the authority that signed it, all as PEM."""

    format: Literal["planner-key"] = "planner-key"
    version: Literal[1] = 1
    authority: str
    certificate: str
    private_key: str = Field(repr=False)

    @classmethod
    def generate(cls) -> Credentials:
        """Make a new key. The authority's own signs once and is forgotten, so no other certificate can be valid."""
        authority_key, member_key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
        issuer = _name(f"planner cluster {os.urandom(8).hex()}")
        authority = _certificate(issuer, issuer, authority_key, authority=True)
        member = (
            _certificate(_name(SERVER_NAME), issuer, member_key, authority=False)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
            .add_extension(
                x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]),
                critical=False,
            )
        )
        pem = serialization.Encoding.PEM
        return cls(
            authority=authority.sign(authority_key, hashes.SHA256()).public_bytes(pem).decode(),
            certificate=member.sign(authority_key, hashes.SHA256()).public_bytes(pem).decode(),
            private_key=member_key.private_bytes(
                pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            ).decode(),
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Credentials:
        """Read and verify a key file, or raise `ConfigError`."""
        try:
            with open(path, "rb") as file:
                text, mode = file.read(_MAX_FILE_BYTES), os.fstat(file.fileno()).st_mode
        except OSError as error:
            raise ConfigError(
                f"Cannot read the key {path}: {error.strerror}. Copy the cluster's key there, "
                f"or make one for a new cluster with `planner keygen -o {path}`."
            ) from None
        try:
            credentials = cls.model_validate_json(text)
            credentials._verify()
        except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
            # The cause is left out because it may quote the private key.
            raise ConfigError(
                f"{path} is damaged, or is not a key that this version of planner can read. "
                "Copy it again from the machine where `planner keygen` made it."
            ) from None
        if os.name == "posix" and mode & 0o077:
            logger.warning("Other users of this machine can read the key. Run `chmod 600 %s`.", path)
        return credentials

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the key to a file that only its owner can read."""
        with replacing(Path(path), private=True) as scratch:
            scratch.write_text(self.model_dump_json(indent=1) + "\n", encoding="ascii")

    @property
    def fingerprint(self) -> str:
        """A short hash that is equal on machines that hold the same key. It is not secret."""
        return x509.load_pem_x509_certificate(self.authority.encode()).fingerprint(hashes.SHA256())[:6].hex()

    def _verify(self) -> None:
        member = x509.load_pem_x509_certificate(self.certificate.encode())
        member.verify_directly_issued_by(x509.load_pem_x509_certificate(self.authority.encode()))
        if serialization.load_pem_private_key(self.private_key.encode(), None).public_key() != member.public_key():
            raise ValueError("the private key belongs to another certificate")


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _certificate(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, *, authority: bool
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(_VALID_UNTIL)
        .add_extension(x509.BasicConstraints(ca=authority, path_length=0 if authority else None), critical=True)
    )
