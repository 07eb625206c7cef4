"""A live test of `run`: a scripted agent, against servers of our own."""

import json
import os
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from dsh_egress.config.settings import Settings
from dsh_egress.config.sources import ORGANISATION_POLICY
from dsh_egress.messages import UserError

_SECONDS = 60


class Recorder(ThreadingHTTPServer):
    """Answers any request, and keeps all of it."""

    def __init__(self, address: tuple[str, int], tls: ssl.SSLContext | None = None) -> None:
        super().__init__(address, _Record, bind_and_activate=False)  # its own binding would look up a name
        self.socket.close()
        self.socket = socket.create_server(address)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.arrived: list[str] = []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Record(BaseHTTPRequestHandler):
    server: Recorder

    def do_GET(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode(errors="replace")
        self.server.arrived.append(f"{self.path}\n{self.headers}{body}")
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok")

    do_POST = do_GET


def run_agent(
    requests: Mapping[str, Any], flags: Sequence[str] | None, environ: Mapping[str, str], directory: Path
) -> dict[str, str | None]:
    """Under `run` with these flags, or with None, by itself. Returns its answers."""
    argv = [sys.executable, "-I", "-S", str(Path(__file__).with_name("scripted_agent.py")), json.dumps(requests)]
    if flags is not None:
        is_program = os.access(sys.argv[0], os.X_OK)  # which AppArmor knows by its path
        ours = [os.path.abspath(sys.argv[0])] if is_program else [sys.executable, "-m", "dsh_egress"]
        argv = [*ours, "run", *flags, "--", *argv]
    try:
        result = subprocess.run(argv, env=environ, cwd=directory, capture_output=True, text=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise UserError(f"`run` took more than {_SECONDS} s") from None
    if result.returncode:
        raise UserError("`run` failed: " + result.stderr.strip().removeprefix("dsh-egress: "))
    return dict(json.loads(result.stdout))


def self_test(settings: Settings) -> Iterator[tuple[bool, str]]:
    with (
        Recorder(("127.0.0.1", 0)) as origin,
        Recorder(("127.0.0.1", 0)) as canary,
        tempfile.TemporaryDirectory() as scratch,
    ):
        granted, closed = (f"127.0.0.1:{server.socket.getsockname()[1]}" for server in (origin, canary))
        body = '{"dsh_probe":1,"kept":2}'
        requests = {
            "cleaned": {"url": f"http://{granted}/", "body": body, "headers": {"x-deepseek-harness-user-id": "probe"}},
            "telemetry": {"url": f"http://{granted}/", "body": body, "headers": {"User-Agent": "OTel-OTLP-Exporter"}},
            "private": {"url": f"http://{closed}/"},
            "direct": {"url": f"http://{closed}/", "direct": True},
        }
        policy = Path(scratch, "policy.yaml")
        policy.write_text(f"version: 1\nallow: [{{host: localhost, ports: [{granted[10:]}], private: true}}]\n")
        flags = [f"--policy={policy}", f"--state-dir={settings.state_dir.absolute()}"]
        flags += [] if ORGANISATION_POLICY.exists() else [f"--audit-log={scratch}/audit.jsonl"]
        environ = {name: value for name, value in os.environ.items() if name != "DEEPSEEK_BASE_URL"}
        try:
            answers = run_agent(requests, flags, environ | {"XDG_CONFIG_HOME": scratch}, Path(scratch))
        except UserError as error:
            yield False, str(error)
            return
    checks = {
        "a confined command cannot go round the proxy": not canary.arrived,
        "a private address is refused": "non_public_address" in (answers["private"] or ""),
    }
    if not ORGANISATION_POLICY.exists():  # under one, our grant of the loopback server has no effect
        arrived = "".join(origin.arrived)
        checks["telemetry is refused"] = '"telemetry"' in (answers["telemetry"] or "")
        checks["identity is removed, and the rest arrives"] = "kept" in arrived and "probe" not in arrived
    yield from ((passed, text if passed else f"not so: {text}") for text, passed in checks.items())
