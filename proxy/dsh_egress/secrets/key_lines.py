"""The lines of a PEM private key that hold private material.

The rest is boilerplate or the public half, which other keys and ordinary requests share.
"""

import base64
import re
import warnings
from collections.abc import Iterator

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import dsa, ec, ed448, ed25519, rsa

from dsh_egress.secrets.formats.keys import openssh_public_key_span

_BLOCK = re.compile(rb"-----BEGIN ([A-Z ]*)PRIVATE KEY-----(.*?)-----END [A-Z ]*PRIVATE KEY-----", re.DOTALL)
_LINE = re.compile(rb"^[ \t]*([A-Za-z0-9+/=]+)[ \t\r]*$", re.MULTILINE)
_PRIVATE_BYTES_PER_LINE = 4
_PKCS8_HEADER = 128  # the parameters of an encrypted PKCS #8 key fit in this


def private_lines(pem: bytes) -> Iterator[bytes]:
    for block in _BLOCK.finditer(pem):
        lines = _LINE.findall(block[2])
        try:
            blob = base64.b64decode(b"".join(lines))
        except ValueError:
            continue
        spans, at = _private_spans(block[0], block[1].strip(), blob), 0.0
        for line in lines:
            end = at + len(line) * 3 / 4
            if any(min(end, stop) - max(at, start) >= _PRIVATE_BYTES_PER_LINE for start, stop in spans):
                yield line
            at = end


def _private_spans(pem: bytes, kind: bytes, blob: bytes) -> list[tuple[int, int]]:
    try:
        numbers = _private_numbers(pem, kind)
    except (TypeError, ValueError, UnsupportedAlgorithm):
        # Encrypted, or of a kind that we cannot take apart: all that follows the public part counts.
        if kind == b"OPENSSH":
            _, public_end = openssh_public_key_span(blob)
            return [(public_end + 4, len(blob))]
        return [(_PKCS8_HEADER if kind == b"ENCRYPTED" else 0, len(blob))]
    return [(at, at + len(number)) for number in numbers if (at := blob.find(number)) >= 0]


def _private_numbers(pem: bytes, kind: bytes) -> list[bytes]:
    load = serialization.load_ssh_private_key if kind == b"OPENSSH" else serialization.load_pem_private_key
    with warnings.catch_warnings(action="ignore"):  # DSA is deprecated
        key = load(pem, None, unsafe_skip_rsa_key_validation=True)
    if isinstance(key, ed25519.Ed25519PrivateKey | ed448.Ed448PrivateKey):
        return [key.private_bytes_raw()]
    if isinstance(key, rsa.RSAPrivateKey):
        parts = key.private_numbers()
        values = [parts.d, parts.p, parts.q, parts.dmp1, parts.dmq1, parts.iqmp]
    elif isinstance(key, ec.EllipticCurvePrivateKey):
        values = [key.private_numbers().private_value]
    elif isinstance(key, dsa.DSAPrivateKey):
        values = [key.private_numbers().x]
    else:
        raise TypeError
    return [value.to_bytes((value.bit_length() + 7) // 8) for value in values]
