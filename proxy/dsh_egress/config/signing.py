"""Signatures: base64 of an ECDSA P-256 SHA-256 signature over a file's bytes, as `openssl dgst` makes."""

import base64
from collections.abc import Sequence
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from dsh_egress.messages import UserError, explain
from dsh_egress.policy.file import PolicyFile

_ALGORITHM = ec.ECDSA(hashes.SHA256())


def load_public_keys(text: str) -> list[ec.EllipticCurvePublicKey]:
    """From PEM text, or a path to it."""
    inline = "-----BEGIN" in text
    name = "a key under `source`" if inline else text
    try:
        pem = text.encode() if inline else Path(text).read_bytes()
        keys = [serialization.load_pem_public_key(b"-----BEGIN" + one) for one in pem.split(b"-----BEGIN")[1:] or [b""]]
    except OSError as error:
        raise UserError(f"cannot read the policy key {explain(error)}") from None
    except (ValueError, UnsupportedAlgorithm):
        raise UserError(f"{name} is not a PEM public key. Make one with: openssl ec -in KEY -pubout") from None
    usable = [key for key in keys if isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)]
    if len(usable) < len(keys):
        raise UserError(f"{name} is not an ECDSA P-256 key")
    return usable


def sign(data: bytes, key_path: Path) -> bytes:
    try:
        key = serialization.load_pem_private_key(key_path.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise UserError(f"{key_path} is not an unencrypted PEM private key") from None
    if not isinstance(key, ec.EllipticCurvePrivateKey) or not isinstance(key.curve, ec.SECP256R1):
        raise UserError(f"{key_path} is not an ECDSA P-256 key")
    return base64.b64encode(key.sign(data, _ALGORITHM)) + b"\n"


def is_signed(data: bytes, signature: bytes, keys: Sequence[ec.EllipticCurvePublicKey]) -> bool:
    for key in keys:
        try:
            key.verify(base64.b64decode(signature), data, _ALGORITHM)
        except (InvalidSignature, ValueError):
            continue
        return True
    return False


def check_signable(file: PolicyFile) -> int:
    """The revision of a policy that is fit to be distributed."""
    document = file.document
    if document.revision is None or document.expires is None:
        raise UserError(f"{file.name}: a signed policy needs `revision` (an integer) and `expires` (a date)")
    return document.revision
