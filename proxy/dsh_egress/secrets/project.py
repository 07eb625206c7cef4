"""The project's own .env files. The command reads and writes the real ones."""

import os
import re
from collections import deque
from collections.abc import Collection
from pathlib import Path

from dsh_egress.files import Fingerprint, fingerprint, open_without_links
from dsh_egress.secrets.redaction import MARKER

_DOTENV = re.compile(r"\.env(?:\..+)?|.+\.env|\.envrc|\.dev\.vars")
_TEMPLATE = re.compile(r"example|sample|template|dist|defaults|schema")
_NOT_THE_PROJECTS = {"node_modules", "venv", "vendor", "target", "dist", "build", "site-packages", "__pycache__"}
_MOST_DIRECTORIES = 500
_DEEPEST = 3


def dotenv_files(directories: list[Path], deep: bool = False) -> list[Path]:
    """With `deep`, also those of the packages beneath the first directory."""
    found: list[Path] = []
    waiting = deque((directory, 0) for directory in directories)
    for _ in range(_MOST_DIRECTORIES):
        if not waiting:
            break
        directory, depth = waiting.popleft()
        descends = deep and depth < _DEEPEST and directory.is_relative_to(directories[0])
        try:
            with os.scandir(directory) as entries:
                for entry in entries:
                    if _DOTENV.fullmatch(entry.name) and not _TEMPLATE.search(entry.name):
                        found += [Path(entry)] if entry.is_file() else []
                    elif descends and _may_hold_a_package(entry):
                        waiting.append((Path(entry), depth + 1))
        except OSError:
            continue
    return found


def _may_hold_a_package(entry: os.DirEntry[str]) -> bool:
    return (
        entry.is_dir(follow_symlinks=False) and not entry.name.startswith(".") and entry.name not in _NOT_THE_PROJECTS
    )


class DotenvKeeper:
    """Puts a real value back where the agent has written the marker that the model saw in its place."""

    def __init__(self, hidden: Collection[Path]) -> None:
        self._hidden = hidden
        self._seen: dict[Path, Fingerprint | None] = {}
        self._lines: dict[Path, dict[str, str]] = {}

    def check(self, paths: list[Path]) -> list[str]:
        """Returns what was put back."""
        restored = []
        for path in dict.fromkeys([*paths, *self._seen]):
            current = fingerprint(path)
            if current != self._seen.get(path) and not any(map(path.is_relative_to, self._hidden)):
                self._seen[path] = current
                try:
                    restored += [f"{name} in {path}" for name in self._mend(path)]
                except OSError:
                    continue
        return restored

    def _mend(self, path: Path) -> list[str]:
        from dotenv.parser import parse_stream

        known = self._lines.setdefault(path, {})
        parts, restored = [], []
        # Through a link, the command could have us read a line from a hidden file and put it into its own.
        with open(
            path, "r+", encoding="utf-8", errors="surrogateescape", newline="", opener=open_without_links
        ) as file:
            for line in parse_stream(file):
                text, name = line.original.string, (line.key or "").lstrip("\ufeff")
                if name and MARKER.search(text) and name in known:
                    text = text.replace(text.strip(), known[name])
                    restored.append(name)
                elif name and not MARKER.search(text) and line.value:
                    known[name] = text.strip()
                parts.append(text)
            if restored:
                file.seek(0)
                file.write("".join(parts))
                file.truncate()
        return restored
