"""Whether a request logs in as somebody else than the user."""

from collections.abc import Iterator, Sequence
from urllib.parse import parse_qsl

from dsh_egress.model.url import Url
from dsh_egress.secrets.placeholders import Fields, basic_login
from dsh_egress.secrets.secret import Secret

LOGIN_HEADERS = frozenset(
    {
        *(b"authorization", b"x-api-key", b"api-key", b"x-goog-api-key", b"x-auth-token", b"x-access-token"),
        *(b"private-token", b"job-token", b"deploy-token", b"x-nuget-apikey", b"x-jfrog-art-api", b"x-dsh-auth-token"),
    }
)
_LOGIN_PARAMETERS = frozenset({"access_token", "private_token", "job_token", "api_key", "api-key", "apikey"})
_SCHEMES = (b"bearer", b"token")
_LONGEST_USER_NAME = 30  # some services take a token in its place


def has_foreign_login(held: Sequence[Secret], url: Url, fields: Fields, to_model: bool) -> bool:
    """`held` are the user's logins for this host."""
    accepted = [secret for secret in held if not secret.awaits_consent]
    ours = {text for secret in accepted for text in (secret.value, secret.placeholder.encode()) if text}
    names = LOGIN_HEADERS.union(*(secret.headers for secret in held))
    given = [value for name, value in fields if name.lower().replace(b"_", b"-") in names and value]
    given += _in_query(url, to_model)
    if not given:
        return any(name.lower() == b"cookie" for name, _ in fields)
    return not all(_is_ours(value, ours) for value in given)


def _in_query(url: Url, to_model: bool) -> Iterator[bytes]:
    for name, value in parse_qsl(url.target.partition("?")[2].replace(";", "&")):
        if name.lower() in _LOGIN_PARAMETERS or (to_model and name == "key"):
            yield value.encode()


def _is_ours(value: bytes, ours: set[bytes]) -> bool:
    scheme, _, credential = value.partition(b" ")
    if value in ours or (credential.strip() in ours and scheme.lower() in (*_SCHEMES, b"basic")):
        return True
    if (login := basic_login(value)) is None:
        return False
    user, _, password = login.partition(b":")
    if password in ours:
        return user in ours or len(user) <= _LONGEST_USER_NAME or b"@" in user
    return login in ours or (user in ours and password in (b"", b"x-oauth-basic"))
