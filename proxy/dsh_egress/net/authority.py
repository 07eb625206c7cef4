"""Our certificate authority, and the TLS contexts that show its leaves to clients."""

import os
import secrets
import ssl
import time
from datetime import UTC, datetime, timedelta
from functools import cached_property, lru_cache
from pathlib import Path
from typing import cast

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID

from dsh_egress.files import locked, write_atomically
from dsh_egress.messages import UserError
from dsh_egress.model.addresses import LOCALHOST
from dsh_egress.model.host import Host, Malformed, parse_host
from dsh_egress.net.roots import CERTIFICATE_FILE, KEY_FILE

type SigningKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey

HTTP1 = ("http/1.1", "http/1.0")
HTTP1_FIRST, HTTP2_FIRST = (*HTTP1, "h2"), ("h2", *HTTP1)
_LIFETIME = timedelta(days=3 * 365)
_LEAF_LIFETIME = timedelta(days=7)
_CLOCK_SKEW = timedelta(days=1)
_CACHED_LEAVES = 256


class ClientTls(ssl.SSLObject):
    server_name: str | None = None
    """What the client asked for."""


def leaf_host(host: Host, server_name: str | None) -> Host:
    """A leaf for the name that the client expects lets it read the refusal of a mismatch."""
    try:
        return parse_host(server_name) if server_name and server_name != host.text else host
    except Malformed:
        return host


class Authority:
    def __init__(self, key: SigningKey, chain: list[x509.Certificate]) -> None:
        self._key, self._certificate = key, chain[0]
        self.pem = b"".join(certificate.public_bytes(Encoding.PEM) for certificate in chain)
        self._intermediates = b"".join(c.public_bytes(Encoding.PEM) for c in chain if c.subject != c.issuer)
        self.expires = min(certificate.not_valid_after_utc for certificate in chain)
        self._cached_context = lru_cache(_CACHED_LEAVES)(self._make_context)

    @classmethod
    def generate(cls) -> "Authority":
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"dsh-egress {secrets.token_hex(4)}")])
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # certificates, CRLs
        certificate = (
            _draft(name, name, key, datetime.now(UTC) + _LIFETIME)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
            .sign(key, hashes.SHA256())
        )
        return cls(key, [certificate])

    @classmethod
    def load(cls, certificate_path: Path, key_path: Path) -> "Authority":
        try:
            chain = x509.load_pem_x509_certificates(certificate_path.read_bytes())
        except ValueError:
            raise UserError(f"{certificate_path} holds no PEM certificate") from None
        try:
            key = load_pem_private_key(key_path.read_bytes(), None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise UserError(f"{key_path} holds no unencrypted PEM private key") from None
        if not isinstance(key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey):
            raise UserError(f"{key_path} must be an ECDSA or RSA key")
        if key.public_key() != chain[0].public_key():
            raise UserError(f"{key_path} is not the key of the first certificate in {certificate_path}")
        if not any(isinstance(e.value, x509.BasicConstraints) and e.value.ca for e in chain[0].extensions):
            raise UserError(f"{certificate_path} is not a CA certificate: it lacks basicConstraints CA:TRUE")
        return cls(key, chain)

    @classmethod
    def kept_in(cls, state_dir: Path, certificate: Path | None, key: Path | None) -> "Authority":
        """The organisation's CA if one is given, else ours. Its certificate is published as ca.pem."""
        if bool(certificate) != bool(key):
            raise UserError("--ca-cert and --ca-key go together")
        with locked(state_dir):
            own = state_dir / KEY_FILE  # the certificate is in there too, so that one write makes both
            if not certificate and not own.exists():
                write_atomically(own, cls.generate().with_key)
            authority = cls.load(certificate or own, key or own)
            authority.require_valid()
            published = state_dir / CERTIFICATE_FILE
            if not published.exists() or published.read_bytes() != authority.pem:
                write_atomically(published, authority.pem, 0o644)
        return authority

    @classmethod
    def restore(cls, with_key: bytes) -> "Authority":
        return cls(cast(SigningKey, load_pem_private_key(with_key, None)), x509.load_pem_x509_certificates(with_key))

    @property
    def with_key(self) -> bytes:
        return _private_pem(self._key) + self.pem

    def require_valid(self) -> None:
        if time.time() >= self.expires.timestamp():
            raise UserError(
                f"the CA expired on {self.expires:%Y-%m-%d %H:%M} UTC. Give a new one with --ca-cert, or delete "
                f"{KEY_FILE} in the state directory; then hand the new {CERTIFICATE_FILE} to the clients."
            )

    def context_for(self, host: Host, protocols: tuple[str, ...] = HTTP1) -> ssl.SSLContext:
        return self._cached_context(host, protocols, int(time.time() // 86400))

    @cached_property
    def _leaf_key(self) -> ec.EllipticCurvePrivateKey:
        return ec.generate_private_key(ec.SECP256R1())

    def _make_context(self, host: Host, protocols: tuple[str, ...], _day: int) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sslobject_class = ClientTls
        context.set_alpn_protocols(protocols)
        context.num_tickets = 0  # the client is close by, so a ticket costs more than resuming saves
        context.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION

        def note_server_name(tls: ClientTls, name: str | None, _: ssl.SSLContext) -> None:
            tls.server_name = name
            if (expected := leaf_host(host, name)) != host:
                tls.context = self.context_for(expected, protocols)

        context.sni_callback = note_server_name  # type: ignore[assignment]
        _load_from_memory(context, *self.leaf_for(host))
        return context

    def leaf_for(self, host: Host) -> tuple[bytes, bytes]:
        """A certificate chain and its key, in PEM."""
        return self._leaf(host) + self._intermediates, _private_pem(self._leaf_key)

    def _leaf(self, host: Host) -> bytes:
        names: list[x509.GeneralName] = [x509.IPAddress(host.address) if host.address else x509.DNSName(host.text)]
        if host.is_localhost:
            names = [x509.DNSName("localhost"), *map(x509.IPAddress, LOCALHOST)]
        subject = x509.Name([x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, "dsh-egress")])
        expires = min(self.expires, datetime.now(UTC) + _LEAF_LIFETIME)
        draft = (
            _draft(subject, self._certificate.subject, self._leaf_key, expires)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        )
        for extension in self._certificate.extensions:
            if isinstance(extension.value, x509.SubjectKeyIdentifier):  # Python 3.13's strict checks need it
                issuer = x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(extension.value)
                draft = draft.add_extension(issuer, critical=False)
        return draft.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, expires: datetime
) -> x509.CertificateBuilder:
    start = datetime.now(UTC) - _CLOCK_SKEW
    draft = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), start, expires)
    return draft.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _private_pem(key: SigningKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def _load_from_memory(context: ssl.SSLContext, *pems: bytes) -> None:
    """The ssl module reads only paths. Pipes have paths, and keep the key off the disk."""
    readers = []
    try:
        for pem in pems:
            reader, writer = os.pipe()
            readers.append(reader)
            with open(writer, "wb") as pipe:
                pipe.write(pem)
        context.load_cert_chain(*(f"/dev/fd/{reader}" for reader in readers))
    finally:
        for reader in readers:
            os.close(reader)
