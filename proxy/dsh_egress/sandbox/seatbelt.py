"""Confinement on macOS: a Seatbelt profile that leaves only the proxy reachable. It is proved before each use."""

import socket
import subprocess
import sys
from pathlib import Path

from dsh_egress.messages import UserError, say

SANDBOX_EXEC = "/usr/bin/sandbox-exec"
_PROBE_SECONDS = 20
# Exits 0 only if the first port connects, while the second is forbidden for both TCP and UDP.
_PROBE = """
import socket, sys
socket.create_connection(("127.0.0.1", int(sys.argv[1])), 5).close()
for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
    try:
        probe = socket.socket(type=kind)
        probe.connect(("127.0.0.1", int(sys.argv[2])))
        probe.send(b"probe")
    except PermissionError:
        continue
    sys.exit("a direct connection was not blocked")
"""


def wrapper(
    port: int, read_only: list[Path], hidden: list[Path], shared: list[Path], writable: list[Path]
) -> list[str]:
    """The words that go before the command. Paths are parameters, so that none can be read as a rule."""
    parameters: list[str] = []

    def path(kind: str, value: Path) -> str:
        name = f"P{len(parameters) // 2}"
        parameters.extend(["-D", f"{name}={value}"])
        return f'({kind} (param "{name}"))'

    protected = [one.resolve() for one in read_only]
    parents = sorted({parent for one in (*protected, *hidden) for parent in one.parents[:-1]})
    rules = [
        "(version 1)",
        "(allow default)",
        "(deny network-outbound)",  # Unix sockets too, mDNSResponder's among them
        f'(allow network-outbound (remote tcp "localhost:{port}"))',  # Seatbelt takes no address here
        *(f"(allow network-outbound (remote unix-socket {path('path-literal', one.resolve())}))" for one in shared),
        # Services that would resolve, fetch or open things on the command's behalf.
        '(deny mach-lookup (global-name "com.apple.dnssd.service") (global-name "com.apple.nsurlsessiond"))',
        '(deny mach-lookup (global-name "com.apple.trustd.agent"))',  # it fetches URLs that a certificate names
        '(deny mach-lookup (global-name "com.apple.SecurityServer") (global-name "com.apple.securityd.xpc"))',
        "(deny lsopen)",
        "(deny appleevent-send)",
        "(deny signal)",
        "(allow signal (target same-sandbox))",
        *(f"(deny file-write* {path('subpath', one)})" for one in protected),
        *(f"(deny file-write-unlink {path('literal', one)})" for one in parents),
        *(f"(allow file-write* {path('subpath', one)})" for one in writable),
        *(f"(deny file-read* file-write* file-link {path('subpath', one)})" for one in hidden),
    ]
    return [SANDBOX_EXEC, *parameters, "-p", "\n".join(rules)]


def prove(words: list[str], port: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as canary:
        failure = _failure([*words, sys.executable, "-I", "-S", "-c", _PROBE, str(port), str(canary.getsockname()[1])])
    if failure:
        raise UserError(
            f"nothing was started, because the Seatbelt profile did not prove itself: {failure}\n"
            "Use the Compose file in deploy/, or --no-confine, with which DSH's telemetry can go round the proxy."
        )
    if _failure([*words, SANDBOX_EXEC, "-p", "(version 1)(allow default)(deny file-write*)", "/usr/bin/true"]):
        say(
            "macOS does not nest sandboxes, so DSH's own cannot start in here, and DSH refuses the commands that "
            "need it (SANDBOX_UNAVAILABLE). Ours does not stand in for it. "
            "To have both, use the Compose file in deploy/."
        )


def _failure(argv: list[str]) -> str:
    try:
        result = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{argv[0]} could not be run ({type(error).__name__})"
    return (result.stderr.strip().splitlines() or ["it failed"])[-1] if result.returncode else ""
