"""Names to addresses: A and AAAA at once, under one deadline, with no search domains."""

import asyncio
import socket
import ssl
import sys
import time
from collections.abc import Callable, Sequence
from ipaddress import ip_address

import dns.asyncresolver
import dns.exception
import dns.resolver

from dsh_egress.model import limits
from dsh_egress.model.addresses import known_addresses
from dsh_egress.model.host import Address, Host
from dsh_egress.net import nameservers
from dsh_egress.net.interfaces import own_addresses
from dsh_egress.net.lookup import LookupFailed

_SECOND_FAMILY_SECONDS = 0.3  # some networks drop AAAA queries
_LONGEST_TTL = 60  # short, since a laptop can change network behind an unchanged stub resolver
_CACHED_NAMES = 2048
_ROUNDS = 2
_SERVERS_FAILED = "the name servers failed"

type Answer = tuple[tuple[Address, ...], float]  # addresses, seconds to keep them


class Resolver:
    def __init__(self, servers: Sequence[str], tls: Callable[[], ssl.SSLContext]) -> None:
        self._servers, self._tls = servers, tls
        self._set = nameservers.set_resolvers(servers, tls)
        self._cache: dict[str, tuple[tuple[Address, ...], float]] = {}
        self._pending: dict[str, asyncio.Task[tuple[Address, ...]]] = {}
        self._network: object = None
        self._next_look = 0.0
        self._notice_change()

    def use(self, servers: Sequence[str]) -> None:
        if servers != self._servers:
            self._servers, self._set = servers, nameservers.set_resolvers(servers, self._tls)
            self._cache.clear()

    def own_addresses(self) -> frozenset[Address]:
        self._notice_change()
        return self._own

    async def resolve(self, host: Host) -> tuple[Address, ...]:
        self._notice_change()
        name = host.text
        if addresses := known_addresses(host) or self._hosts.get(name):
            return addresses
        addresses, expiry = self._cache.get(name, ((), 0))
        if expiry > time.monotonic():
            return addresses
        if name not in self._pending:
            task = self._pending[name] = asyncio.ensure_future(self._look_up(name))
            task.add_done_callback(lambda _: (self._pending.pop(name), task.cancelled() or task.exception()))
        return await asyncio.shield(self._pending[name])

    def _notice_change(self) -> None:
        """Start afresh when the machine changes network. Looks at most once a second."""
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + 1
        try:
            self._look_at_network()
        except OSError:  # out of descriptors: the last view stands
            if self._network is None:
                raise

    def _look_at_network(self) -> None:
        files = [path.stat() for path in (nameservers.HOSTS, nameservers.RESOLV_CONF) if path.exists()]
        own = own_addresses()
        network = (own, [(file.st_ino, file.st_ctime_ns) for file in files])
        if network != self._network:
            self._hosts = nameservers.read_hosts()
            self._system = nameservers.system_servers()
            self._cache.clear()
            self._own, self._network = own, network

    async def _look_up(self, name: str) -> tuple[Address, ...]:
        domain = name
        while domain and domain not in self._set:
            domain = domain.partition(".")[2]
        try:
            async with asyncio.timeout(limits.DNS_SECONDS):
                if sys.platform == "darwin" and domain not in self._set:
                    addresses, ttl = await _ask_macos(name)
                else:
                    addresses, ttl = await _ask_both(self._set.get(domain, self._system), name)
        except TimeoutError:
            raise LookupFailed(f"no name server answered within {limits.DNS_SECONDS} s") from None
        if len(self._cache) >= _CACHED_NAMES:
            del self._cache[next(iter(self._cache))]
        self._cache[name] = addresses, time.monotonic() + min(ttl, _LONGEST_TTL)
        return addresses


async def _ask_both(servers: nameservers.Servers, name: str) -> Answer:
    tasks = [asyncio.ensure_future(_ask_in_turn(servers, name, kind)) for kind in ("A", "AAAA")]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        answered = any(not isinstance(task.result(), str) for task in done)
        # Without A many machines reach nothing, so that query gets time for a second try.
        await asyncio.wait(tasks[:1], timeout=2 * nameservers.SECONDS_PER_SERVER if answered else None)
        answered = answered or not isinstance(tasks[0].result(), str)
        await asyncio.wait(tasks, timeout=_SECOND_FAMILY_SECONDS if answered else None)
        lacks_a = not tasks[0].done()
        results = [task.result() for task in tasks if task.done()]
    finally:
        for task in tasks:
            task.cancel()
    answers = [result for result in results if not isinstance(result, str)]
    if not answers:
        raise LookupFailed(results[0])
    addresses = tuple(address for found, _ in answers for address in found)
    return addresses, 0 if lacks_a else min(ttl for _, ttl in answers)


async def _ask_in_turn(servers: nameservers.Servers, name: str, kind: str) -> Answer | str:
    """Each server gets a head start on the next, and a late answer from an earlier one still counts."""
    waiting: set[asyncio.Task[Answer | str]] = set()
    try:
        for server in servers * _ROUNDS:
            waiting.add(asyncio.ensure_future(_ask(server, name, kind)))
            done, waiting = await asyncio.wait(
                waiting, timeout=nameservers.SECONDS_PER_SERVER, return_when=asyncio.FIRST_COMPLETED
            )
            if results := [task.result() for task in done if task.result() != _SERVERS_FAILED]:
                return results[0]
        for task in asyncio.as_completed(waiting):
            if (result := await task) != _SERVERS_FAILED:
                return result
        return _SERVERS_FAILED
    finally:
        for unfinished in waiting:
            unfinished.cancel()


async def _ask(resolver: dns.asyncresolver.Resolver, name: str, kind: str) -> Answer | str:
    """An answer, or why there is none."""
    try:
        answer = await resolver.resolve(name + ".", kind, search=False, lifetime=limits.DNS_SECONDS + 1)
    except (dns.resolver.NXDOMAIN, dns.resolver.NoAnswer):
        return "the name has no address"
    except (dns.exception.DNSException, OSError):
        return _SERVERS_FAILED
    return tuple(ip_address(record.address) for record in answer), answer.expiration - time.time()


async def _ask_macos(name: str) -> Answer:
    """Only the system's resolver knows the name servers of a VPN on macOS."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(name + ".", None, type=socket.SOCK_STREAM)
    except OSError:
        raise LookupFailed("the name has no address") from None
    return tuple(ip_address(entry[4][0]) for entry in found), 0
