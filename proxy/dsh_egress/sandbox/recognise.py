"""Knows DSH in a command line."""

import os
import re
import shutil
import socket
from collections.abc import Mapping, Sequence
from itertools import pairwise

from dsh_egress.messages import UserError
from dsh_egress.model import dsh

_LAUNCHERS = {"npx", "npm", "pnpm", "pnpx", "yarn", "bun", "bunx", "node", "env"}
_DSH = re.compile(r"@deepseek-ai/dsh\b(?!-)|(?:^|[/_-])dsh(?:[.@][^/]*)?$")
_TAKE_A_VALUE = {"-p", "--package", "-C", "--dir", "--prefix", "--cwd"}
_VERSION_SECONDS = 60


def dsh_prefix(argv: Sequence[str]) -> list[str]:
    """The words that start DSH, or none if the command is something else."""
    words = argv if os.path.basename(argv[0]) in _LAUNCHERS else argv[:1]
    for at, (before, word) in enumerate(pairwise(["", *words])):
        if _DSH.search(word) and "=" not in word and before not in _TAKE_A_VALUE:
            return list(argv[: at + 2 if list(argv[at + 1 : at + 2]) == ["--"] else at + 1])
    return []


def with_web_port(argv: Sequence[str]) -> tuple[list[str], int | None]:
    """For `dsh web`, the port that it will print. `--port 0` is settled here, since we must know it."""
    prefix = dsh_prefix(argv)
    rest = [part for word in argv[len(prefix) :] for part in (word.split("=", 1) if word.startswith("--") else [word])]
    pairs = list(pairwise(rest))
    if not prefix or not (rest[:1] == ["web"] or ("--profile", "web") in pairs) or {"-h", "--help"} & set(rest):
        return list(argv), None
    named = [
        at + 1
        for at, (flag, value) in enumerate(pairs)
        if flag == "--port" and value.isdecimal() and int(value) < 65536
    ]
    if not named:
        return list(argv), dsh.WEB_PORT
    if port := int(rest[named[-1]]):
        return list(argv), port
    with socket.create_server(("127.0.0.1", 0)) as probe:
        rest[named[-1]] = str(probe.getsockname()[1])
    return prefix + rest, int(rest[named[-1]])


def require_version(
    wrapper: Sequence[str], argv: Sequence[str], environ: Mapping[str, str], lists: Mapping[str, Sequence[str]]
) -> None:
    """Runs confined, like the command. If that is not DSH itself, the DSH on its PATH is checked."""
    prefix = dsh_prefix(argv) or ["dsh"] * bool(shutil.which("dsh", path=environ.get("PATH")))
    if not prefix or not lists:
        return
    import subprocess

    try:
        asked = [*wrapper, *prefix, "--version"]
        output = subprocess.run(
            asked, env=environ, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_VERSION_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        raise UserError(
            f"{next(iter(lists))} lists the DSH versions that may run, and `{prefix[-1]} --version` failed"
        ) from None
    version = (output.stdout.decode(errors="replace").split() or ["(none)"])[-1].removeprefix("v")
    for where, versions in lists.items():
        if version not in (listed.removeprefix("v") for listed in versions):
            raise UserError(f"DSH {version} is not a version that {where} lists: {', '.join(versions) or 'none'}")
