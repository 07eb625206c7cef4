"""One of the user's secrets, and where sending it is ordinary work."""

from dataclasses import dataclass, field

from dsh_egress.model.pattern import Pattern
from dsh_egress.model.url import Url

AUTHENTICATION_HEADERS = frozenset(
    {
        b"authorization",
        b"api-key",
        b"x-api-key",
        b"x-goog-api-key",
        b"x-auth-token",
        b"x-dsh-auth-token",
        b"private-token",
        b"x-amz-security-token",
        b"x-amz-sso_bearer_token",
    }
)
SIGNED_URL_PARAMETERS = frozenset({b"x-amz-security-token", b"access_token", b"private_token", b"key"})


@dataclass(frozen=True, slots=True)
class Secret:
    value: bytes = field(repr=False)
    source: str
    """Where it was found, such as ~/.netrc. This is all that is ever shown of it."""
    homes: tuple[Pattern, ...] = ()
    """Hosts that may get it in an authentication header or a signed URL."""
    token_paths: tuple[str, ...] = ()
    """Paths on those hosts that may get it in a body too."""

    def at_home(self, url: Url) -> bool:
        """A wildcard holds only over TLS: anyone can have a name under amazonaws.com, but not a certificate for it."""
        return any(pattern.matches(url.host) and (url.tls or not pattern.stars) for pattern in self.homes)

    def at_token_endpoint(self, url: Url) -> bool:
        return url.path in self.token_paths and self.at_home(url)
