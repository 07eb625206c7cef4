"""A live test of `run`, against two servers of its own on loopback."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from dsh_egress.config.settings import Settings
from dsh_egress.config.sources import ORGANISATION_POLICY

_SECONDS = 60
_PROBE = """
import http.client, json, os, socket, sys
granted, closed = sys.argv[1:]
def post(port, headers):
    proxy = http.client.HTTPConnection(os.environ["http_proxy"].removeprefix("http://"), timeout=20)
    proxy.request("POST", f"http://127.0.0.1:{port}/", b'{"dsh_probe":1,"kept":2}', headers)
    return proxy.getresponse().read().decode()
print(json.dumps({
    "cleaned": post(granted, {"x-deepseek-harness-user-id": "probe"}),
    "telemetry": post(granted, {"User-Agent": "OTel-OTLP-Exporter-Probe"}),
    "private": post(closed, {}),
    "direct": socket.socket().connect_ex(("127.0.0.1", int(closed))) == 0,
}))
"""


class _Echo(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        echo = bytes(self.headers) + self.rfile.read(int(self.headers["Content-Length"]))
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + echo)


def self_test(settings: Settings) -> Iterator[tuple[bool, str]]:
    with (
        HTTPServer(("127.0.0.1", 0), _Echo) as origin,
        socket.create_server(("127.0.0.1", 0)) as canary,
        tempfile.TemporaryDirectory() as scratch,
    ):
        threading.Thread(target=origin.serve_forever, args=[0.05], daemon=True).start()
        ports = [str(origin.server_port), str(canary.getsockname()[1])]
        policy = Path(scratch, "policy.yaml")
        policy.write_text(f"version: 1\nallow: [{{host: localhost, ports: [{ports[0]}], private: true}}]\n")
        ours = (
            [sys.argv[0]] if os.access(sys.argv[0], os.X_OK) else [sys.executable, "-m", "dsh_egress"]
        )  # AppArmor knows the first
        flags = [
            f"--policy={policy}",
            f"--audit-log={scratch}/audit.jsonl",
            f"--state-dir={settings.state_dir.absolute()}",
        ]
        environ = {name: value for name, value in os.environ.items() if name != "DEEPSEEK_BASE_URL"} | {
            "XDG_CONFIG_HOME": scratch
        }
        argv = [
            os.path.abspath(ours[0]),
            *ours[1:],
            "run",
            *flags,
            "--",
            sys.executable,
            "-I",
            "-S",
            "-c",
            _PROBE,
            *ports,
        ]
        try:
            result = subprocess.run(argv, env=environ, cwd=scratch, capture_output=True, text=True, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            result = subprocess.CompletedProcess(argv, 1, "", f"it took more than {_SECONDS} s")
        origin.shutdown()
    if result.returncode:
        yield False, "`run` failed: " + result.stderr.strip().removeprefix("dsh-egress: ")
        return
    seen = json.loads(result.stdout)
    checks = {
        "a confined command cannot go round the proxy": not seen["direct"],
        "a private address is refused": "non_public_address" in seen["private"],
    }
    if not ORGANISATION_POLICY.exists():  # under one, our grant of the loopback server has no effect
        checks["telemetry is refused"] = '"telemetry"' in seen["telemetry"]
        checks["identity is removed, and the rest arrives"] = (
            "kept" in seen["cleaned"] and "probe" not in seen["cleaned"]
        )
    yield from ((passed, text if passed else f"not so: {text}") for text, passed in checks.items())
