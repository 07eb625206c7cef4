"""A certificate database for Chromium, which reads no bundle. The command sees it in place of the user's own."""

import ctypes
import os
from pathlib import Path

DIRECTORY = "pki"
"""In the run's directory. It is mounted over ~/.pki."""
# Chromium opens the database for writing, which fails in DSH's sandbox. So that module is not `critical`, and a second
# opens it for reading. NSS would overwrite the second's parameters if it found "internal" there in lower case.
_MODULES = """\
library=
name=NSS Internal PKCS #11 Module
NSS=Flags=internal slotParams=(1={{slotFlags=[ECC,RSA,RANDOM,SHA1,SHA256,SHA512,AES,SSL,TLS]}})

library=
name=dsh-egress
parameters=configdir='sql:{directory}' flags=readOnly
NSS=Flags=Internal slotParams=(1={{slotFlags=[ECC,RSA,RANDOM,SHA1,SHA256,SHA512,AES,SSL,TLS]}})

"""
_LIBRARY = "libnss3.so"
_TRUSTED_FOR_TLS = b"C,,"


class _Item(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("data", ctypes.c_char_p), ("length", ctypes.c_uint))


def users_directory() -> Path:
    return Path.home() / ".pki"


def is_installed() -> bool:
    """Without the library there is no browser to need it."""
    places = [*Path("/usr/lib").glob("*-linux-*"), Path("/usr/lib64"), Path("/usr/lib")]
    return any((place / _LIBRARY).exists() for place in places)


def write_database(run_directory: Path, certificate: bytes) -> None:
    """With NSS itself, so call it in a process of its own. `certificate` is in DER."""
    private = run_directory / "nssdb"  # the command can write the place where this ends up
    private.mkdir()
    nss = ctypes.CDLL(_LIBRARY)
    for name in ("PK11_GetInternalKeySlot", "CERT_GetDefaultCertDB", "CERT_NewTempCertificate"):
        getattr(nss, name).restype = ctypes.c_void_p
    if nss.NSS_InitReadWrite(b"sql:" + os.fsencode(private)):
        return
    slot, database = ctypes.c_void_p(nss.PK11_GetInternalKeySlot()), ctypes.c_void_p(nss.CERT_GetDefaultCertDB())
    nss.PK11_InitPin(slot, None, b"")
    item, trust = _Item(0, certificate, len(certificate)), (ctypes.c_uint * 3)()
    parsed = ctypes.c_void_p(nss.CERT_NewTempCertificate(database, ctypes.byref(item), None, 0, 1))
    failed = (
        not parsed
        or nss.PK11_ImportCert(slot, parsed, ctypes.c_ulong(0), b"dsh-egress", 0)
        or nss.CERT_DecodeTrustString(trust, _TRUSTED_FOR_TLS)
        or nss.CERT_ChangeCertTrust(database, parsed, trust)
    )
    if not failed:
        (private / "pkcs11.txt").write_text(_MODULES.format(directory=users_directory() / private.name))
        private.rename(run_directory / DIRECTORY / private.name)
