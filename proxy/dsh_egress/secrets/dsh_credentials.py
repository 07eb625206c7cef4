"""Saves the keys that DSH has stored in its copy of .credentials.yaml to the real file."""

import errno
import io
from pathlib import Path
from typing import Any

import yaml

from dsh_egress.files import write_atomically
from dsh_egress.messages import say
from dsh_egress.secrets.formats.text import load_yaml
from dsh_egress.secrets.placeholders import is_placeholder
from dsh_egress.secrets.redaction import MARKER

NAME = ".credentials.yaml"


def save_changes(real: Path, before: bytes, after: bytes) -> None:
    """Apply what differs between two states of the copy. The real file keeps its comments and its other keys."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    editor, real = YAML(), real.resolve()
    editor.width = 1 << 30
    try:
        old, new = (load_yaml(data.decode("utf-8-sig")) for data in (before, after))
        text = real.read_text("utf-8-sig") if real.exists() else ""
        document = editor.load(text) or {}
        if not _apply(document, old, new):
            return
    except (ValueError, TypeError, AttributeError, RecursionError, yaml.YAMLError, YAMLError):
        say(f"a change to {NAME} is not kept, since the file would not be in its usual format")
        return
    edited = io.BytesIO()
    editor.dump(document, edited)
    try:
        write_atomically(real, edited.getvalue())
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        # It is a link's target, which we have masked, and a mount point cannot be replaced.
        real.write_bytes(edited.getvalue())
        real.with_name(f".{real.name}.new").unlink()


def _apply(document: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether anything changed."""
    changed = False
    moved = {value for value in _texts(new) if is_placeholder(value)}
    for name, value in old.items():
        if name not in new and name in document and not moved & set(_texts(value)):
            del document[name]
            changed = True
    for name, value in new.items():
        if value == old.get(name):
            continue
        if isinstance(value, dict) and isinstance(document.get(name), dict):
            changed |= _apply(document[name], old.get(name) or {}, value)
        elif value and not any(is_placeholder(text) or MARKER.search(text) for text in _texts(value)):
            document[name] = value
            changed = True
    return changed


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    return [str(value)]
