"""The sealed network, nginx as the origin, and each proxy that is compared."""

import contextlib
import os
import resource
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import trustme

from tests.e2e.lab import network as net
from tests.e2e.lab.client import Client, eventually
from tests.e2e.lab.dns_server import NameServer
from tests.e2e.lab.machine import BIN, Account, accepts, children, free_port
from tests.planted import value

FAR = "44.128.1.2"  # the same nginx, over a link that delays real packets
NAMES = ("*.bench.test", "api.deepseek.com")
NGINX = """
daemon off; user root; pid {home}/nginx.pid; error_log /dev/null; worker_processes 1;
events {{ worker_connections 8192; }}
http {{
  client_body_temp_path {home}/www/bodies;
  access_log off; sendfile on; keepalive_requests 1000000; client_max_body_size 0; default_type text/html;
  ssl_certificate {home}/origin.pem; ssl_certificate_key {home}/origin.pem; ssl_protocols TLSv1.3; root {home}/www;
  server {{
    listen 80; listen {near}:443 ssl; listen {far}:443 ssl;
    location /chat/completions {{ return 200 "data: first"; }}
    # Unlike `return`, this reads the whole body before it answers.
    location /sink {{ proxy_pass http://127.0.0.1/chat/completions; proxy_pass_request_body off;
                     proxy_set_header Content-Length 0; }}
  }}
  server {{
    listen {registry}:443 ssl http2;
    location /repo {{ proxy_pass http://127.0.0.1:8080; }}
  }}
}}
"""
QUIET_NGINX = """
daemon off; user root; pid {home}/quiet.pid; error_log /dev/null; events {{}}
http {{
  access_log off; keepalive_requests 1000000; ssl_certificate {home}/origin.pem; ssl_certificate_key {home}/origin.pem;
  server {{ listen {address}:443 ssl; return 200; }}
}}
"""
QUIET_HOST, QUIET = "quiet.bench.test", "44.128.1.4"  # an origin that no other client keeps busy
SQUID = """
http_port {port} ssl-bump tls-cert={home}/squid-ca.pem generate-host-certificates=on
sslcrtd_program /usr/lib/squid/security_file_certgen
tls_outgoing_options cafile={roots}
ssl_bump {action} all
http_access allow all
cache deny all
access_log stdio:{home}/squid-{port}.log
cache_log /dev/null
pid_filename none
pinger_enable off
max_filedescriptors 8192
"""
REGISTRY = "44.128.1.3"  # far too, and it offers HTTP/2 as real registries do


@dataclass
class Peer:
    process: subprocess.Popen
    client: Client

    def cpu(self):
        """Seconds on a processor so far, helpers included."""

        def of(pid):
            own = sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
            return own + sum(map(of, children(pid)))

        return of(self.process.pid) / 1e9


class Rig:
    def __enter__(self):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._scratch = Path(tempfile.mkdtemp(prefix="dsh-egress-bench-", dir="/var/tmp"))
        self._scratch.chmod(0o755)
        self._peers = {}
        self.network, self.ca = net.Network(self._scratch), trustme.CA()
        net.mount("-t", "tmpfs", "tmpfs", "/dev/shm")
        self.home, self.roots = self._scratch / "home", self._scratch / "roots.pem"
        # As many roots as a real machine has, since loading them is part of starting.
        self.roots.write_bytes(self.ca.cert_pem.bytes() + Path("/etc/ssl/certs/ca-certificates.crt").read_bytes())
        self.account = Account(self.home, self.roots)
        self.home.chmod(0o777)
        self.dns = NameServer(self.network)
        self.dns.ttl = 60
        self.www = self.home / "www"
        self.www.mkdir()
        net.mount("-t", "tmpfs", "tmpfs", self.www)
        with self.network.in_world():
            net.ip(f"addr add {FAR} dev lo\naddr add {REGISTRY} dev lo\naddr add {QUIET} dev lo")
        self.account.write("origin.pem", self.ca.issue_cert(*NAMES).private_key_and_cert_chain_pem.bytes())
        self.dns.zone[QUIET_HOST] = [QUIET]
        for name, text in {"nginx": NGINX, "quiet": QUIET_NGINX}.items():
            config = text.format(home=self.home, near=net.PUBLIC, far=FAR, registry=REGISTRY, address=QUIET)
            path = self.account.write(f"{name}.conf", config)
            self.account.spawn(*self.network.enter_world, "nginx", "-e", "/dev/null", "-c", path)
        eventually(lambda: accepts(443, net.PUBLIC) and accepts(443, QUIET))
        self.account.write("secrets", "\n".join(value(str(number)) for number in range(200)))
        self.account.policy(
            "secrets: {files: [~/secrets]}\nallow: [{host: tunnel.bench.test, inspect: false}, events.bench.test:9443,"
            " {host: api.bench.test, model: true}, {host: www.bench.test, access: send, paths: [/sink]}]\nread_budget: 1 GiB"
        )
        return self

    def __exit__(self, *_):
        self.account.close()
        subprocess.run(["umount", "--lazy", self.www, self._scratch / "etc-layer"])
        shutil.rmtree(self._scratch)

    def peer(self, name):
        return self._peers.get(name) or self._peers.setdefault(name, self._start_peer(name))

    def end_peers(self):
        """Squid's cost depends on what it has carried before, so each row starts its own."""
        while self._peers:
            process = self._peers.popitem()[1].process
            process.kill()
            process.wait()

    def _start_peer(self, name):
        account, port = self.account, free_port()
        if name.startswith("dsh-egress"):
            served = account.serve(
                *["-q"] * name.endswith("-s"), through="mitmdump" if name.endswith("-s") else "serve"
            )
            return Peer(served.process, served)
        if name == "mitmdump":
            options = ["stream_large_bodies=1", "http2=false", f"ssl_verify_upstream_trusted_ca={self.roots}"]
            options += [r"ignore_hosts=tunnel\.bench"]
            process = account.spawn(BIN / "mitmdump", "-q", "-p", port, *(f"--set={option}" for option in options))
            ca_file = self.home / ".mitmproxy/mitmproxy-ca-cert.pem"
        else:
            ca, bumps = trustme.CA(), name == "Squid bump"
            account.write("squid-ca.pem", ca.cert_pem.bytes() + ca.private_key_pem.bytes(), 0o644)
            action = "stare" if bumps else "splice"
            text = SQUID.format(port=port, home=self.home, roots=self.roots, action=action)
            text = text if bumps else f"http_port {port}\n" + text.partition("splice all")[2]
            process = account.spawn("squid", "-N", "-n", f"s{port}", "-f", account.write(f"{port}.conf", text, 0o644))
            ca_file = account.write(f"{port}.pem", ca.cert_pem.bytes()) if bumps else self.roots
        eventually(lambda: accepts(port))
        return Peer(process, Client(port, ca_file))

    @contextlib.contextmanager
    def delayed(self, round_trip_ms):
        """Packets to FAR and REGISTRY go through wirefilter, between two tap devices."""
        hub, quiet = (
            tempfile.mkdtemp(dir=self.home) + "/hub",
            {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "stdin": subprocess.PIPE},
        )
        processes = [self.account.spawn("vde_switch", "--hub", "--tap", "near", "--sock", hub, **quiet)]
        eventually(lambda: os.path.exists(hub + "/ctl"))
        processes.append(self.account.spawn("wirefilter", "-v", f"{hub}:tap://far", "-d", round_trip_ms / 2, **quiet))
        eventually(lambda: "far:" in Path("/proc/thread-self/net/dev").read_text())
        net.ip(f"link set far netns /proc/{os.getpid()}/fd/{self.network.world}\naddr add 44.128.1.1/24 dev near")
        net.ip("link set near up txqueuelen 10000")
        with self.network.in_world():
            net.ip("link set far up txqueuelen 10000\nroute add 44.128.1.1 dev far")
        eventually(lambda: accepts(443, FAR) and accepts(443, REGISTRY))
        try:
            yield
        finally:
            for process in processes:
                process.kill()
                process.wait()
