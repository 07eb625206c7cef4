"""One of the user's secrets, and the services that it belongs to."""

import re
from dataclasses import dataclass, field

from dsh_egress.model.client import Client, ClientSet
from dsh_egress.model.pattern import Pattern
from dsh_egress.model.url import Url

SIGNED_URL_PARAMETERS = frozenset({b"x-amz-security-token", b"access_token", b"private_token", b"key"})
ANY_PATH = "*"
USER_ID_SOURCE = "DSH's user id"

_AUTHENTICATES = re.compile(rb"auth|token|key|secret|passw|credential|-api$")
# Services store or echo these, and the agent could then read a real value back.
_ECHOED = re.compile(rb"-meta-|idempoten|^access-control-|^sec-|^proxy-")


def is_authentication_header(name: bytes) -> bool:
    """By its name: Authorization, PRIVATE-TOKEN, x-goog-api-key and the like."""
    name = name.lower()
    return _AUTHENTICATES.search(name) is not None and _ECHOED.search(name) is None


@dataclass(frozen=True, slots=True)
class Service:
    hosts: Pattern
    port: int | None = None
    """None is any port."""
    cleartext: bool = False
    """The user's own configuration sends the secret to this service over http://."""
    roots: bytes = b""
    """The service's own CA, as a kubeconfig gives it."""

    def names(self, url: Url) -> bool:
        """A wildcard holds only over TLS: anyone can have a name under amazonaws.com, but not a certificate for it."""
        return self.hosts.matches(url.host) and (url.tls or not self.hosts.stars)

    def is_at(self, url: Url) -> bool:
        return self.names(url) and self.port in (None, url.port)


@dataclass(frozen=True, slots=True)
class Secret:
    value: bytes = field(repr=False)
    source: str
    """Where it was found, such as ~/.netrc. This and `name` are all that is ever shown of it."""
    services: tuple[Service, ...] = ()
    """These may get it in an authentication header or a signed URL."""
    token_paths: tuple[str, ...] = ()
    """Paths at those services that may get it in a body too."""
    name: str = ""
    """What `allow --secret` calls it. Empty for what belongs to no host, such as a private key."""
    placeholder: str = ""
    """What the agent holds in its place, if anything."""
    headers: frozenset[bytes] = frozenset()
    """Other headers that its placeholder is filled in, beside those with an authenticating name."""
    by_shape: bool = False
    """It was never learned, and only looks like a well-known kind of token."""
    was_swapped: bool = False
    """It had a placeholder, until it went from its file."""
    awaits_consent: bool = False
    """It turned up in a file that the command can write, so it may be a stranger's."""
    clients: ClientSet | None = None
    """Those that may have it filled in, if not all."""

    @property
    def description(self) -> str:
        return f"what looks like {self.source}" if self.by_shape else f"a secret from {self.source}"

    def is_for(self, client: Client) -> bool:
        return self.clients is None or client in self.clients

    def belongs_to(self, url: Url) -> bool:
        return any(service.names(url) for service in self.services)

    def may_fill(self, url: Url, on_loopback: bool, bound_by_rule: bool) -> bool:
        """Whether its placeholder may be filled in on this connection."""
        if self.awaits_consent:
            return False
        services = [service for service in self.services if service.is_at(url)]
        if url.tls or on_loopback:
            return bool(services) or bound_by_rule
        return any(service.cleartext for service in services)

    def may_be_in_body(self, url: Url) -> bool:
        return (url.path in self.token_paths or ANY_PATH in self.token_paths) and self.belongs_to(url)
