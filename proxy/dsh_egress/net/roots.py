"""The roots that origins are verified against."""

import os
from collections.abc import Sequence
from pathlib import Path

from dsh_egress.messages import UserError, explain

CERTIFICATE_FILE, KEY_FILE, BUNDLE_FILE = "ca.pem", "ca-key.pem", "ca-bundle.pem"
SYSTEM_BUNDLES = [
    Path("/etc/ssl/certs/ca-certificates.crt"),  # Debian, Ubuntu, Arch, Alpine
    Path("/etc/pki/tls/certs/ca-bundle.crt"),  # Fedora, RHEL
    Path("/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"),
    Path("/etc/ssl/ca-bundle.pem"),  # openSUSE
    Path("/etc/ssl/cert.pem"),  # macOS, Alpine
]


def system_bundle() -> Path | None:
    return next((path for path in SYSTEM_BUNDLES if path.exists()), None)


def read_roots(extra: Sequence[Path | bytes] = (), reads_cert_file: bool = True) -> bytes:
    """The PEM of SSL_CERT_FILE, or else of the system's bundle, and of `extra`."""
    named = os.environ.get("SSL_CERT_FILE") if reads_cert_file else None
    bundle = Path(named) if named else system_bundle()
    if bundle is None:
        raise UserError("this system has no CA bundle. Install ca-certificates, or set SSL_CERT_FILE.")
    roots = []
    for path in (bundle, *extra):
        try:
            roots.append(b"".join(certificates_in(path.read_bytes() if isinstance(path, Path) else path)))
        except OSError as error:
            raise UserError(f"cannot read the trusted roots: {explain(error)}") from None
        if not roots[-1]:
            name = path if isinstance(path, Path) else "an entry of `network.roots`"
            raise UserError(f"{name} holds no PEM certificate, so it cannot serve as trusted roots")
    return b"".join(roots)


def certificates_in(pem: bytes) -> list[bytes]:
    """And nothing else: bundles are shown to the command, and a file may hold a key too."""
    marker, end = b"-----BEGIN CERTIFICATE-----", b"-----END CERTIFICATE-----"
    return [marker + block.partition(end)[0] + end + b"\n" for block in pem.split(marker)[1:]]
