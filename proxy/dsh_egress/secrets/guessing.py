"""Tells a secret from a setting, by its name and by what its value looks like."""

import re
from urllib.parse import unquote

_SECRET_NAME = re.compile(r"(?:KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|_PASS|_PWD|_AUTH|_PAT)(?:_|$)")
_SETTING_NAME = re.compile(r"PUBLIC|PUBLISHABLE|^GPG_KEYS?$|_(?:ID|URL|URI|FILE|PATH|DIR|NAME|HOST|SOCK|TYPE|HEADER)$")
_CHOSEN_BY_A_PERSON = re.compile(r"PASS|PWD|SECRET")
_PATH_OR_URL = re.compile(r"[~.]{0,2}/[\w.-]+/[\w./-]*[a-z]{3}[\w./-]*$|[a-z][\w+]*://|\$[{(]")
_WORDS = re.compile(r"(?:[A-Z]?[a-z]{3,}+|[A-Z]{3,}+|\b(?:[a-z]{1,2}|[A-Z][a-z]?)\b|\d++\b|[\W_])++")
_DUMMY = re.compile(r"change|example|your|dummy|test|secret|password|placeholder|dev|local|replace|here", re.IGNORECASE)
LOGIN_IN_URL = re.compile(
    r"(?P<scheme>\b[a-z][a-z0-9+]{1,24})://(?P<user>[^\s/:@\"']*)(?::(?P<password>[^\s/\"']*))?@(?P<host>[^\s/?#@\"',]+)"
)


def is_words(value: str) -> bool:
    """Whether it is made of words and numbers, as `Internal-Server-Error` is, and so could be ordinary text."""
    return _WORDS.fullmatch(value.replace("_", "-")) is not None


def has_secret_name(name: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).upper()
    return _SECRET_NAME.search(name) is not None and _SETTING_NAME.search(name) is None


def secrets_in(name: str, value: str) -> list[str]:
    """The secret parts of a variable or a `name = value` line."""
    if "PRIVATE KEY-----" in value:
        return [value.replace("\\n", "\n")]
    if login := LOGIN_IN_URL.search(value):
        password = unquote(login["password"] or "")
        if not password or password == login["user"] or _is_dummy(password):
            return []
        # With the user's name, even a short password is unmistakable.
        return [password, f"{login['user']}:{login['password']}@"]
    if not has_secret_name(name) or _PATH_OR_URL.match(value) or _is_dummy(value):
        return []
    if is_words(value) and not _CHOSEN_BY_A_PERSON.search(name.upper()):
        return []  # CACHE_KEY=application-cache
    return [value]


def _is_dummy(value: str) -> bool:
    return is_words(value) and _DUMMY.search(value) is not None
