"""Who may use the proxy, and the name that each goes by in the audit log."""

import base64
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dsh_egress.messages import UserError
from dsh_egress.model.addresses import Network, is_loopback, unwrapped
from dsh_egress.model.host import Address, Malformed
from dsh_egress.model.pattern import parse_network
from dsh_egress.model.request import Client
from dsh_egress.model.verdict import Reason, Refused, Verdict

LOGIN_RULE = "--clients-file"
NEEDS_LOGIN = Verdict(False, Reason.DENIED_BY_RULE, "This proxy needs a valid login.", LOGIN_RULE)
_NOT_ALLOWED = Verdict(False, Reason.DENIED_BY_RULE, "This client's address is not allowed.", "--allow-client")


@dataclass(frozen=True)
class Clients:
    ranges: tuple[Network, ...] = ()
    logins: Mapping[bytes, str] | None = None
    """Names by the digest of `name:password`, so that timing tells nothing of a password. None if none is needed."""

    def admit(self, address: Address) -> None:
        """Loopback may always connect, though with a clients file it must log in like any other."""
        if is_loopback(address) or (self.logins is not None and not self.ranges):
            return
        if not any(unwrapped(address) in network for network in self.ranges):
            raise Refused(_NOT_ALLOWED)

    def identify(self, anonymous: Client, proxy_authorization: bytes) -> Client:
        if self.logins is None:
            return anonymous
        scheme, _, encoded = proxy_authorization.partition(b" ")
        try:
            digest = hashlib.sha256(base64.b64decode(encoded)).digest()
        except ValueError:
            raise Refused(NEEDS_LOGIN) from None
        if scheme.lower() != b"basic" or digest not in self.logins:
            raise Refused(NEEDS_LOGIN)
        return Client(self.logins[digest], digest)

    def has_revoked(self, client: Client) -> bool:
        return bool(client.login) and client.login not in (self.logins or ())


def read_clients(ranges: list[str], path: Path | None) -> Clients:
    try:
        networks = tuple(map(parse_network, ranges))
    except Malformed:
        raise UserError("--allow-client takes an address or a range, such as 10.1.0.0/16") from None
    if not path:
        return Clients(networks)
    logins = {}
    for number, line in enumerate(map(str.strip, path.read_text("utf-8-sig", "replace").splitlines()), 1):
        if line and not line.startswith("#"):
            name, _, password = line.partition(":")
            if not name or not password:
                raise UserError(f"{path}:{number}: write name:password")
            logins[hashlib.sha256(line.encode()).digest()] = name
    return Clients(networks, logins)
