"""Small pieces that several readers share."""

import base64
import json
import re
from typing import Any

import yaml


class _Loader(yaml.CSafeLoader):
    """Leaves times as text, so that a copy spells them as the original does."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def load_yaml(text: str) -> Any:
    return yaml.load(text, _Loader) or {}


def dump_yaml(document: Any) -> str:
    return yaml.dump(document, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True, width=1 << 30)


def without_comments(text: str) -> str:
    return re.sub(r"(?m)^[ \t]*[#;].*\n?", "", text)


def json_strings(text: str, names: str) -> list[str]:
    """The values of members whose names match, in JSON or in a database file that holds JSON."""
    return [json.loads(raw) for raw in re.findall(rf'"(?:{names})"\s*:\s*("(?:[^"\\\x00-\x1f]|\\.)*")', text)]


def decode_base64(text: str) -> str:
    return base64.b64decode(text + "==").decode(errors="replace")
