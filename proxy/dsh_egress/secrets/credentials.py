"""Keys that the agent never holds: it gets a placeholder, and we put the real value in on the way out."""

import base64
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dsh_egress.messages import explain
from dsh_egress.model import dsh
from dsh_egress.model.pattern import Pattern, parse_pattern
from dsh_egress.model.url import Url
from dsh_egress.policy.layers import Policy
from dsh_egress.secrets.secret import Secret

type Fields = tuple[tuple[bytes, bytes], ...]

_HEADERS = (b"authorization", b"x-api-key")
_FITS_A_HEADER = re.compile(r"[ -~]+")


def placeholder(variable: str, salt: str = "") -> str:
    """The end is marked, so that no placeholder is the start of another."""
    return f"dsh-egress-{salt}{variable}-placeholder"


@dataclass(frozen=True, slots=True)
class Credential:
    variable: str
    placeholder: str
    value: str = field(repr=False)
    endpoints: tuple[tuple[Pattern, int | None], ...]

    def belongs_to(self, url: Url) -> bool:
        return any(url.port == (port or 443) and pattern.matches(url.host) for pattern, port in self.endpoints)

    @property
    def secret(self) -> Secret:
        return Secret(self.value.encode(), f"${self.variable}", tuple(pattern for pattern, _ in self.endpoints))


def bind(
    policy: Policy, environ: Mapping[str, str], setup: dsh.Setup | None, salt: str
) -> tuple[list[Credential], list[str]]:
    """The policy's credentials and, given DSH's set-up, its model key; and why any cannot be used.

    One with no value here is left out.
    """
    wanted = [(entry.variable, entry.file, entry.hosts) for entry in policy.credentials]
    if setup:
        model = tuple((parse_pattern(url.host.text), url.port) for url in setup.deepseek)
        file = next((file for variable, file, _ in wanted if variable == dsh.KEY_VARIABLE), None)
        wanted.append((dsh.KEY_VARIABLE, file, model))
    credentials, problems = [], []
    for variable, file, endpoints in wanted:
        try:
            value = (
                Path(os.path.expanduser(file)).read_text("utf-8-sig", "replace") if file else environ.get(variable, "")
            )
        except OSError as error:
            problems.append(f"cannot read the credential for {variable}: {explain(error)}")
            continue
        if _FITS_A_HEADER.fullmatch(value := value.strip()):
            credentials.append(Credential(variable, placeholder(variable, salt), value, endpoints))
        elif value:
            problems.append(f"the value of {variable} must be one line of ASCII, to fit in a header")
    return credentials, problems


def fill_in(fields: Fields, url: Url, credentials: Sequence[Credential]) -> Fields:
    """The caller has made sure of the connection: verified TLS, or a granted loopback port."""

    def swap(text: bytes) -> bytes:
        for credential in credentials:
            if credential.placeholder.encode() in text and credential.belongs_to(url):
                text = text.replace(credential.placeholder.encode(), credential.value.encode())
        return text

    def filled(value: bytes) -> bytes:
        if value[:6].lower() != b"basic ":
            return swap(value)
        try:
            login = base64.b64decode(value[6:].strip(), validate=True)
        except ValueError:
            return value
        return value if swap(login) == login else value[:6] + base64.b64encode(swap(login))

    return tuple((name, filled(value) if name.lower() in _HEADERS else value) for name, value in fields)
