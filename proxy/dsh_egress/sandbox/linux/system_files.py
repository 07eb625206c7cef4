"""The system files that read differently inside: name resolution, trusted roots and ssh's configuration."""

import contextlib
import glob
import os
import pwd
import re
import shutil
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

from dsh_egress.net.roots import BUNDLE_FILE, SYSTEM_BUNDLES
from dsh_egress.sandbox import trust
from dsh_egress.sandbox.linux.network import GATEWAY

_SSH_CONFIG = Path("/etc/ssh/ssh_config")
_JDKS_IN_HOME = (".sdkman/candidates/java/*", ".jdks/*", ".gradle/jdks/*", ".asdf/installs/java/*")


def replacements(files: Mapping[str, bytes], environ: Mapping[str, str]) -> dict[Path, bytes]:
    """By real path. `files` are the trust files."""
    wanted = dict.fromkeys(SYSTEM_BUNDLES, files[BUNDLE_FILE])
    wanted |= dict.fromkeys(_java_stores(environ), files[trust.JAVA_STORE])
    wanted[Path("/etc/hosts")] = _hosts()
    wanted |= _with_this_user(Path("/etc/passwd"))
    if os.geteuid() != 0:  # root's files belong to nobody in here, which ssh rejects; a copy belongs to the user
        wanted |= dict(_ssh_configs(_SSH_CONFIG, set()))
    found = {path.resolve(): data for path, data in wanted.items() if os.path.isfile(path)}
    return found | {Path("/etc/resolv.conf").resolve(): f"nameserver {GATEWAY}\n".encode()}


def _hosts() -> bytes:
    """Only loopback names stay. Any other must be asked for, so that its connections are judged by name."""
    own = f"127.0.0.1 localhost {socket.gethostname()}\n::1 localhost\n".encode()
    hosts = Path("/etc/hosts")
    return own + b"".join(
        re.findall(rb"(?m)^[ \t]*(?:127\.|::1\s).*\n", hosts.read_bytes() + b"\n" if hosts.exists() else b"")
    )


def _with_this_user(passwd: Path) -> dict[Path, bytes]:
    """A user from SSSD or systemd-userdb is looked up through a socket, which is closed inside."""
    with contextlib.suppress(KeyError, OSError):
        user, known = pwd.getpwuid(os.geteuid()), passwd.read_bytes()
        if not re.search(rb"(?m)^[^:]*:[^:]*:%d:" % user.pw_uid, known):
            line = ":".join(map(str, (user.pw_name, "x", *user[2:])))
            return {passwd: known.rstrip(b"\n") + os.fsencode(f"\n{line}\n")}
    return {}


def _java_stores(environ: Mapping[str, str]) -> Iterator[Path]:
    """For a JVM that is started without our JAVA_TOOL_OPTIONS."""
    homes = [environ.get("JAVA_HOME", ""), *glob.glob("/usr/lib/jvm/*")]
    homes += [str(path) for pattern in _JDKS_IN_HOME for path in Path.home().glob(pattern)]
    if java := shutil.which("java"):
        homes.append(str(Path(java).resolve().parent.parent))
    for home in filter(None, homes):
        yield from (Path(home, part, "security/cacerts") for part in ("lib", "jre/lib"))


def _ssh_configs(path: Path, seen: set[Path]) -> Iterator[tuple[Path, bytes]]:
    if path in seen or not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return
    seen.add(path)
    data = path.read_bytes()
    yield path, data
    for line in re.findall(r"(?im)^\s*Include[\s=]+(.*)", os.fsdecode(data)):
        for pattern in line.split():
            for name in glob.glob(str(_SSH_CONFIG.parent / pattern.strip('"'))):
                yield from _ssh_configs(Path(name), seen)
