"""Files of names and values: .env files, DSH's credentials, and files that a policy names."""

import io
import re
from collections.abc import Iterator, Mapping
from typing import Any

from dsh_egress.model import dsh
from dsh_egress.secrets.findings import Context, Findings
from dsh_egress.secrets.formats.text import dump_yaml, load_yaml
from dsh_egress.secrets.guessing import has_secret_name, is_words, secrets_in
from dsh_egress.secrets.placeholders import is_placeholder
from dsh_egress.secrets.secret import ANY_PATH, USER_ID_SOURCE, Secret, Service
from dsh_egress.secrets.services import endpoints_beside, services, vendor_hosts
from dsh_egress.secrets.shapes import shape_of

_PAIR = re.compile(r"""(?:export\s+)?["']?([\w.-]+)["']?\s*(?:=(?!=*$)|:(?!//))\s*(.*?),?""")
_LONG_ENOUGH_TO_BE_A_TOKEN = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=-]{20,}")


def read_dotenv(text: str) -> dict[str, str]:
    from dotenv.parser import parse_stream

    return {line.key: line.value for line in parse_stream(io.StringIO(text)) if line.key and line.value}


def key_services(name: str, value: str, context: Context) -> tuple[Service, ...]:
    """Where a key belongs, by DSH's accepted configuration, by its name, or by its shape."""
    found = [Service(url.pattern, url.port) for url in context.setup.endpoints_of(name)]
    if not found and (shape := shape_of(value)):
        found += services(*shape.hosts)
    return (*found, *services(*vendor_hosts(name)))


def project_dotenv(text: str, found: Findings) -> str:
    """The command reads the real file, so its secrets are only watched."""
    variables = read_dotenv(text)
    for name, value in variables.items():
        belongs = key_services(name, value, found.context) + services(*endpoints_beside(name, variables))
        for secret in secrets_in(name, value) or ([value] if shape_of(value) else []):
            if not is_placeholder(secret):
                found.secrets.append(Secret(secret.encode(), f"{name} in {found.path.name}", belongs, name=name))
    return text


def dsh_dotenv(text: str, found: Findings) -> str:
    lines = []
    for name, value in read_dotenv(text).items():
        if has_secret_name(name):
            value = found.swap_key(value, key_services(name, value, found.context), name)
        quote = next((mark for mark in "'\"`" if mark not in value), "")  # Node's reader knows no escapes
        lines.append(f"{name}={quote}{value}{quote}\n")
    return "".join(lines)


def dsh_credentials(text: str, found: Findings) -> str:
    """A mapping of names to keys. Later releases put that under `refs`, and logins under `records`."""
    document = load_yaml(text)
    for keys in (document, document.get("refs") or {}):
        for name, value in keys.items():
            if isinstance(value, str):
                keys[name] = found.swap_key(value, key_services(name, value, found.context), name)
    for name, record in (document.get("records") or {}).items():
        _swap_record(name, record, found)
    return dump_yaml(document) if document else ""


def _swap_record(name: str, record: dict[str, Any], found: Findings) -> None:
    fields = list(_text_fields(record))
    belongs = found.accepted(name, [holder[key] for holder, key in fields if key == "issuer"])
    if provider := dsh.PROVIDER_HOSTS.get(name.rpartition("/")[2]):
        belongs += services(provider)
    if "deepseek" in name.lower():
        belongs += services(dsh.MODEL_API.host.text, dsh.PLATFORM)
    for holder, key in fields:
        if key in ("access", "refresh") or has_secret_name(key):
            holder[key] = found.swap(holder[key], belongs, f"{name}:{key}", (ANY_PATH,) if "refresh" in key else ())


def _text_fields(holder: Mapping[str, Any]) -> Iterator[tuple[Any, str]]:
    for key, value in holder.items():
        if isinstance(value, dict):
            yield from _text_fields(value)
        elif isinstance(value, str):
            yield holder, key


def dsh_user_id(text: str, found: Findings) -> str:
    found.secrets.append(Secret(text.strip().encode(), USER_ID_SOURCE))
    return text


def named_file(text: str, found: Findings) -> str:
    """A file in `secrets.files`: a key, one value to a line, or `name = value` lines."""
    if "PRIVATE KEY-----" in text:
        found.watch(text.replace("\\n", "\n"))
        return text
    for line in map(str.strip, text.splitlines()):
        if not line or line.startswith("#"):
            continue
        pair = _PAIR.fullmatch(line)
        name, value = (pair[1], pair[2].strip("\"'")) if pair else (found.path.name, line.strip("\"'"))
        values = secrets_in(name, value)
        looks_random = _LONG_ENOUGH_TO_BE_A_TOKEN.fullmatch(value) and not is_words(value)
        if not values and "://" not in value and (looks_random or not pair):
            values = [value]
        found.secrets += [Secret(one.encode(), found.source, name=name) for one in values]
    return text
