"""The files that make programs trust our CA beside the usual roots."""

import base64
import hashlib
import re
import struct

from dsh_egress.net.roots import BUNDLE_FILE

JAVA_STORE = "cacerts"


def trust_files(roots: bytes, ca: bytes) -> dict[str, bytes]:
    return {BUNDLE_FILE: ca + roots, JAVA_STORE: _java_store(ca + roots)}


def _java_store(pem: bytes) -> bytes:
    """JKS, which every JVM reads, under the password that its own store has."""
    blocks = re.findall(rb"-----BEGIN CERTIFICATE-----([^-]*)-----END", pem)
    parts = [struct.pack(">III", 0xFEEDFEED, 2, len(blocks))]
    for number, der in enumerate(map(base64.b64decode, blocks)):
        alias = b"root-%d" % number
        parts += (struct.pack(">IH", 2, len(alias)), alias, struct.pack(">QH5sI", 0, 5, b"X.509", len(der)), der)
    store = b"".join(parts)
    return (
        store
        + hashlib.sha1("changeit".encode("utf-16-be") + b"Mighty Aphrodite" + store, usedforsecurity=False).digest()
    )
