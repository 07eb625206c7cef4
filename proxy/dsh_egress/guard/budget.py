"""The read budget. A read of an unlisted host is charged with the compressed size of all that the agent chose.

Each client's reads go through one zlib stream. Its output is enough to rebuild them all, so its size bounds the
information that they can carry, and whatever repeats is cheap.
"""

import itertools
import zlib
from ipaddress import ip_address, ip_network
from typing import Any

from mitmproxy import http

from dsh_egress.config.live import LiveConfig
from dsh_egress.guard.ledger import Ledger, key_of
from dsh_egress.guard.state import FlowState
from dsh_egress.http.messages import Fields
from dsh_egress.model.addresses import is_loopback, unwrapped
from dsh_egress.model.client import Client
from dsh_egress.model.host import Host
from dsh_egress.model.url import Url

_ACCOUNTS = 256  # losing one only makes that client's next reads cost more
_REMEMBERED, _HEADS = 4096, 16
_THIS_MACHINE = key_of("this machine")


def _new_stream() -> Any:
    return zlib.compressobj(level=3, wbits=-15, memLevel=5)  # small tables stay in the processor's cache


class _Account:
    def __init__(self, key: int) -> None:
        self.key = key
        self.stream = _new_stream()
        self.tokens: dict[int, bytes | None] = {}
        """By hash, the redirect targets and cookies that came in answers, each with what is charged in its place."""
        self.heads: dict[object, bytes] = {}
        """Methods and headers that have been paid for, each with the number that is charged when it comes again."""
        self._numbers = itertools.count()

    def remember_head(self, head: object) -> None:
        if len(self.heads) >= _HEADS:
            del self.heads[next(iter(self.heads))]
        self.heads[head] = b"\0%x " % next(self._numbers)

    def remember(self, value: object, is_cheap: bool) -> None:
        if len(self.tokens) >= _REMEMBERED:
            del self.tokens[next(iter(self.tokens))]
        if not self.tokens.get(hash(value)):
            self.tokens[hash(value)] = b"\0%x" % next(self._numbers) if is_cheap else None


class Budget:
    def __init__(self, config: LiveConfig, ledger: Ledger, has_one_client: bool) -> None:
        self._config, self._ledger, self._has_one_client = config, ledger, has_one_client
        self._accounts: dict[str, _Account] = {}

    def charge(self, state: FlowState, request: http.Request) -> bool:
        """False if the budget does not stretch to this request."""
        account, data, url = self._account(state.client), request.data, state.url
        fields = data.headers.fields
        # `url` is decoded, so many targets that are not UTF-8 would be one.
        if account.tokens and data.path.isascii() and (token := account.tokens.get(hash(url))):
            place = token
            fields = tuple(field for field in fields if field != (b"Host", url.host.text.encode()))
        else:
            place = b"%d %d %s %s" % (url.tls, url.port, url.host.text.encode(), data.path)
        if account.tokens and b"cookie" in state.headers:
            fields = tuple((name, _with_tokens(account, value)) for name, value in fields)
        usual = data.method, data.http_version, fields
        number = account.heads.get(usual)
        head = number or b"\n".join([data.method, data.http_version, *map(b":".join, fields), b""])
        if not self._spend(account, state, b"%s%s\n%s" % (head, place, data.content or b"")):
            return False
        if not number:
            account.remember_head(usual)
        return True

    def charge_lookup(self, state: FlowState, host: Host) -> bool:
        """For the name that a redirect points to. A host with no budget may have echoed it from the request."""
        return self._spend(
            self._account(state.client), state, b"\0" if state.verdict.is_charged else host.text.encode()
        )

    def note_redirect(self, state: FlowState, target: Url) -> None:
        self._account(state.client).remember(target, is_cheap=state.verdict.is_charged)

    def note_cookies(self, state: FlowState, fields: Fields) -> None:
        for name, value in fields:
            if len(name) == len(b"set-cookie") and name.lower() == b"set-cookie":
                self._account(state.client).remember(value.partition(b";")[0].strip(), is_cheap=True)

    def was_redirected_to(self, client: Client, url: Url) -> bool:
        return hash(url) in self._account(client).tokens

    def spent(self, client: Client) -> int:
        return self._ledger.spent(self._account(client).key, self._config.clock())

    def _spend(self, account: _Account, state: FlowState, text: bytes) -> bool:
        size = len(account.stream.compress(text)) + len(account.stream.flush(zlib.Z_BLOCK))
        if self._ledger.spend(account.key, size, self._config.snapshot.policy.read_budget, self._config.clock()):
            state.charged += size
            return True
        account.stream = _new_stream()  # or a second try would be a cheap repeat of what was refused
        return False

    def _account(self, client: Client) -> _Account:
        name = "" if self._has_one_client else client.name
        if not (account := self._accounts.get(name)):
            if len(self._accounts) >= _ACCOUNTS:
                del self._accounts[next(iter(self._accounts))]
            account = self._accounts[name] = _Account(self._key(client))
        return account

    def _key(self, client: Client) -> int:
        """One machine has many addresses: all of loopback, and a whole IPv6 subnet."""
        if client.login:
            return key_of(f"login {client.name}")
        try:
            address = unwrapped(ip_address(client.name.partition("%")[0]))
        except ValueError:
            return _THIS_MACHINE
        if self._has_one_client or is_loopback(address) or address in self._config.snapshot.machine.own_addresses:
            return _THIS_MACHINE
        return key_of(str(ip_network((address, 64 if address.version == 6 else 32), strict=False)))


def _with_tokens(account: _Account, value: bytes) -> bytes:
    return b"; ".join(account.tokens.get(hash(pair)) or pair for pair in value.split(b"; "))
