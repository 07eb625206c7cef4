"""Private keys, and ssh's configuration, which names more of them."""

import base64
import glob
import re
from pathlib import Path

from dsh_egress.secrets.findings import Findings

_OPENSSH = re.compile(r"-----BEGIN OPENSSH PRIVATE KEY-----([^-]*)")
_MAGIC = b"openssh-key-v1\0"


def private_key(text: str, found: Findings) -> str:
    """The copy is the public half, with which ssh and ssh-keygen turn to the agent."""
    if "PRIVATE KEY-----" in text:
        found.watch(text)
    elif text.startswith("PuTTY-User-Key-File"):
        for line in text.partition("Private-Lines:")[2].splitlines()[1:]:
            found.watch(line)
    if not (match := _OPENSSH.search(text)):
        return ""
    blob = base64.b64decode(match[1])
    start, end = openssh_public_key_span(blob)
    public = blob[start:end]
    kind = public[4 : 4 + int.from_bytes(public[:4])]
    return f"{kind.decode()} {base64.b64encode(public).decode()}\n"


def openssh_public_key_span(blob: bytes) -> tuple[int, int]:
    """PROTOCOL.key in OpenSSH: a magic, three strings, a count, the public key, then the private part."""
    at = len(_MAGIC)
    for _ in ("cipher", "key derivation", "its options"):
        at += 4 + int.from_bytes(blob[at : at + 4])
    at += 4
    return at + 4, at + 4 + int.from_bytes(blob[at : at + 4])


def ssh_config(text: str, found: Findings) -> str:
    for keyword, value in re.findall(r"(?im)^\s*(IdentityFile|Include)[\s=]+(.*\S)", text):
        if keyword.lower() == "identityfile":
            found.also_read(value, private_key)
            continue
        for pattern in value.split():
            for name in glob.glob(str(Path.home() / ".ssh" / re.sub(r"^~/", "../", pattern.strip('"')))):
                found.also_read(name, ssh_config)
    return text
