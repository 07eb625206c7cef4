"""Who may use the proxy, and the name that each goes by in the audit log."""

import base64
import hashlib
from pathlib import Path

from mitmproxy import http

from dsh_egress.config.settings import Settings
from dsh_egress.engine.refusal import LOGIN_RULE
from dsh_egress.messages import UserError
from dsh_egress.model.addresses import Kind, readings
from dsh_egress.model.host import Address, Malformed
from dsh_egress.model.pattern import parse_network
from dsh_egress.model.verdict import Reason, Refused, Verdict


class Clients:
    def __init__(self, ranges: list[str], logins: Path | None) -> None:
        try:
            self._ranges = [parse_network(text) for text in ranges]
        except Malformed:
            raise UserError("--allow-client takes an address or a range, such as 10.1.0.0/16") from None
        self._path = logins
        self.reload()

    @classmethod
    def for_listeners(cls, settings: Settings, addresses: list[Address]) -> "Clients":
        exposed = any(readings(address)[0][1] is not Kind.LOOPBACK for address in addresses)
        if exposed and not (settings.allow_client or settings.clients_file):
            raise UserError(
                "listening beyond loopback would make this an open proxy. "
                "Say who may use it, with --allow-client CIDR or --clients-file F."
            )
        return cls(settings.allow_client, settings.clients_file)

    def reload(self) -> None:
        names = {}
        lines = self._path.read_text("utf-8-sig", "replace").splitlines() if self._path else []
        for number, line in enumerate((line.strip() for line in lines), 1):
            if line and not line.startswith("#"):
                name, _, password = line.partition(":")
                if not name or not password:
                    raise UserError(f"{self._path}:{number}: write name:password")
                names[_digest(line.encode())] = name
        if self._path and not names:
            raise UserError(f"{self._path} names no client: write name:password, one to a line")
        self._names = names

    def admit(self, address: Address) -> None:
        """Loopback may always connect, though with a clients file it must log in like any other."""
        address, kind = readings(address)[0]
        in_range = any(address in network for network in self._ranges)
        if not (kind is Kind.LOOPBACK or in_range or (self._names and not self._ranges)):
            raise Refused(
                Verdict(False, Reason.DENIED_BY_RULE, "This client's address is not allowed.", "--allow-client")
            )

    def identify(self, address: Address, head: http.Request) -> str:
        if not self._names:
            return str(address)
        scheme, _, encoded = head.headers.get("proxy-authorization", "").partition(" ")
        try:
            name = self._names.get(_digest(base64.b64decode(encoded))) if scheme.lower() == "basic" else None
        except ValueError:
            name = None
        if name is None:
            raise Refused(Verdict(False, Reason.DENIED_BY_RULE, "This proxy needs a valid login.", LOGIN_RULE))
        return name


def _digest(login: bytes) -> bytes:
    """Looked up by digest, so that timing tells nothing of a password."""
    return hashlib.sha256(login).digest()
