"""Where a provider's API is, by the catalogue of the DSH that is installed. Its files are read, never run."""

import contextlib
import re
import shutil
from pathlib import Path

from dsh_egress.model import dsh

_DATA = "@earendil-works/pi-ai/dist/providers/data"
_BESIDE = ("node_modules", ".pnpm/node_modules", "node_modules/.pnpm/node_modules")  # as npm and pnpm lay it out


def base_urls(provider: str, path: str | None) -> list[str]:
    """`path` is the PATH that DSH is on."""
    program = shutil.which("dsh", path=path) if re.fullmatch(r"[\w-]+", provider) else None
    for directory in Path(program).resolve().parents if program else ():
        for file in (directory / modules / _DATA / f"{provider}.json" for modules in _BESIDE):
            with contextlib.suppress(OSError):
                text = file.read_text("utf-8", "replace") if file.is_file() else ""
                if origins := re.findall(r'"baseUrl": ?"(https://[\w.-]+)[/"]', text):
                    return list(dict.fromkeys(origins))
    return [f"https://{dsh.PROVIDER_HOSTS[provider]}"] if provider in dsh.PROVIDER_HOSTS else []
