"""Who may use the proxy, and who each client is to the policy and in the audit log."""

import base64
import contextlib
import grp
import hashlib
import hmac
import os
import pwd
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dsh_egress.messages import UserError
from dsh_egress.model.addresses import LOCALHOST, Network, is_loopback, unwrapped
from dsh_egress.model.client import Client
from dsh_egress.model.host import Address, Malformed
from dsh_egress.model.pattern import parse_network
from dsh_egress.model.verdict import Reason, Refused, Verdict

LOGIN_RULE = "--clients-file"
NEEDS_LOGIN = Verdict(False, Reason.DENIED_BY_RULE, "This proxy needs a valid login.", LOGIN_RULE)
_NOT_ALLOWED = Verdict(False, Reason.DENIED_BY_RULE, "This client's address is not allowed.", "--allow-client")
_BCRYPT = re.compile(r"(\$2[aby]\$(?:0[4-9]|1[0-6])\$[./A-Za-z0-9]{53})(?::([^:]*))?")
_OTHER_HASH = re.compile(r"\$(?:2[aby]|apr1|argon2i?d?|[156y])\$.{20,}|\{SHA\}.{28}")


@dataclass(frozen=True)
class Login:
    name: str
    digest: bytes = field(repr=False)
    """Of its line, which for a plain password is what the client sends."""
    hashed: bytes = field(default=b"", repr=False)
    groups: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Clients:
    ranges: tuple[Network, ...] = ()
    logins: Mapping[bytes, Login] | None = None
    """By digest. None if no login is needed."""
    by_name: Mapping[bytes, list[Login]] = field(default_factory=dict)

    def admit(self, address: Address) -> None:
        """Loopback may always connect, though with a clients file it must log in like any other."""
        if is_loopback(address) or (self.logins is not None and not self.ranges):
            return
        if not any(unwrapped(address) in network for network in self.ranges):
            raise Refused(_NOT_ALLOWED)

    async def identify(self, anonymous: Client, proxy_authorization: bytes) -> Client:
        if self.logins is None:
            return anonymous
        scheme, _, encoded = proxy_authorization.partition(b" ")
        with contextlib.suppress(ValueError):
            given = base64.b64decode(encoded) if scheme.lower() == b"basic" else b""
            for login in self.by_name.get(given.partition(b":")[0], ()):
                if await _accepts(login, given, anonymous.address):
                    return Client(login.name, login.digest, login.groups | {login.name.casefold()}, anonymous.address)
        raise Refused(NEEDS_LOGIN)

    def has_revoked(self, client: Client) -> bool:
        return bool(client.login) and client.login not in (self.logins or ())

    def groups_of(self, name: str) -> frozenset[str]:
        return frozenset().union(*(login.groups for login in self.by_name.get(name.encode(), ())))


async def _accepts(login: Login, given: bytes, address: Address | None) -> bool:
    if not login.hashed:
        return hmac.compare_digest(hashlib.sha256(given).digest(), login.digest)
    from dsh_egress.config import passwords  # it needs asyncio, which `run` must not wait for

    return await passwords.matches(given.partition(b":")[2], login.hashed, address)


def read_clients(ranges: list[str], path: Path | None) -> Clients:
    try:
        networks = tuple(map(parse_network, ranges))
    except Malformed:
        raise UserError("--allow-client takes an address or a range, such as 10.1.0.0/16") from None
    if not path:
        return Clients(networks)
    lines = enumerate(map(str.strip, path.read_text("utf-8-sig", "replace").splitlines()), 1)
    logins = [_login(line, f"{path}:{number}") for number, line in lines if line and not line.startswith("#")]
    by_name: dict[bytes, list[Login]] = {}
    for login in logins:
        by_name.setdefault(login.name.encode(), []).append(login)
    return Clients(networks, {login.digest: login for login in logins}, by_name)


def _login(line: str, where: str) -> Login:
    name, _, password = line.partition(":")
    digest = hashlib.sha256(line.encode()).digest()
    if not name or not password:
        raise UserError(f"{where}: write name:password, or name:BCRYPT-HASH:group,group")
    if hashed := _BCRYPT.fullmatch(password):
        groups = {group.strip().casefold() for group in (hashed[2] or "").split(",")}
        return Login(name, digest, hashed[1].encode(), frozenset(groups - {""}))
    if _OTHER_HASH.fullmatch(password):
        raise UserError(
            f"{where}: this is not a whole bcrypt hash with a cost up to 16. Make one with: htpasswd -nB NAME"
        )
    return Login(name, digest)


def this_user() -> Client:
    """The client of a `run`: the account that started it, with its groups."""
    name, names = str(os.geteuid()), set()
    with contextlib.suppress(KeyError):
        name = pwd.getpwuid(os.geteuid()).pw_name
    for number in {os.getegid(), *os.getgroups()}:
        with contextlib.suppress(KeyError):
            names.add(grp.getgrgid(number).gr_name.casefold())
    return Client(name, names=frozenset({name.casefold(), *names}), address=LOCALHOST[0])
