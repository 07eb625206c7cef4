"""The whole proxy in the test's own process, on loopback. It needs no root.

The resolver and the clock are the test's. Whatever address the gate dials, the connection goes to one origin on
loopback, and `dialled` says what the address was.
"""

import asyncio
import json
import socket
import threading
import time
from ipaddress import ip_address

import aiohappyeyeballs
import uvloop

from dsh_egress.addons import CHECKS
from dsh_egress.config.settings import load_settings
from dsh_egress.config.startup import load_startup
from dsh_egress.net.authority import Authority
from dsh_egress.net.lookup import LookupFailed
from dsh_egress.server.addon_files import OtherAddons
from dsh_egress.server.host import Server
from dsh_egress.server.proxy import Proxy
from tests.e2e.lab.client import Client, eventually
from tests.e2e.lab.network import PUBLIC


class Names:
    """A name that `zone` lacks has a public address."""

    def __init__(self):
        self.zone, self.queries, self.own = {}, [], frozenset()

    async def resolve(self, host):
        self.queries.append(host.text)
        if not (addresses := self.zone.get(host.text, [PUBLIC])):
            raise LookupFailed("no such name")
        return tuple(map(ip_address, addresses))

    def own_addresses(self):
        return self.own


class Redirected(socket.socket):
    def getpeername(self):
        return self.meant_for


class World:
    def __init__(self, home, origin, monkeypatch):
        self.home, self.origin, self.names, self.dialled = home, origin, Names(), []
        self.now, self.told = time.time(), []
        self.setenv = monkeypatch.setenv
        self._running = []
        monkeypatch.setattr(aiohappyeyeballs, "start_connection", self._dial)

    def write(self, name, text):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def policy(self, text):
        return self.write(".config/dsh-egress/policy.yaml", f"version: 1\n{text}\n")

    def startup(self, personal=False, **flags):
        settings = load_settings({"state_dir": self.home / "state"} | flags)
        return load_startup(settings, personal, tell=self.told.append)

    def assemble(self, checks=CHECKS, **flags):
        return Proxy(self.startup(**flags), Authority.generate(), None, checks, self.names, lambda: self.now)

    def start(self, rules=None, **flags):
        if rules is not None:
            self.policy(rules)
        self._running.append(Running(self.assemble(**flags), self.home))
        return self._running[-1]

    def close(self):
        for running in self._running:
            running.stop()

    async def _dial(self, targets, **_):
        raw = Redirected()
        raw.meant_for = targets[0][4]
        self.dialled.append(raw.meant_for[0])
        raw.connect(("127.0.0.1", self.origin.port))
        raw.setblocking(False)
        return raw


class Running(Client):
    def __init__(self, proxy, home):
        listener = socket.create_server(("127.0.0.1", 0))
        super().__init__(listener.getsockname()[1], home / f"ca-{listener.getsockname()[1]}.pem")
        self.ca_file.write_bytes(proxy.authority.pem)
        self.proxy, self._server = proxy, Server(proxy, OtherAddons(proxy.startup.addon_files))
        proxy.config.set_own_ports(frozenset([self.port]))
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.call(self._server.listen(listener))

    def call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(20)

    @property
    def open_connections(self):
        return len(self._server.occupancy._tasks)

    def reload(self):
        self.call(self.proxy.refresh(force=True))

    def records(self, at_least=0):
        path = self.proxy.startup.settings.audit_path
        eventually(lambda: path.read_bytes().count(b"\n") >= at_least)
        return [json.loads(line) for line in path.read_bytes().splitlines()]

    def stop(self):
        self.call(self._server.drain(0))
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
