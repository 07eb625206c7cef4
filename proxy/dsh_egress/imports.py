"""Keeps libraries from loading what we never use, which would be a third of the start-up."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, cast

_NO_PLUGINS = "PYDANTIC_DISABLE_PLUGINS"
_given = os.environ.get(_NO_PLUGINS)
_ours = False


def own_process() -> None:
    """For our own command, where no other code will want the libraries whole."""
    global _ours
    _ours = True
    # Finding plugins reads every installed package, and one that is found is shown our settings.
    os.environ[_NO_PLUGINS] = "1"


def as_given(environ: Mapping[str, str]) -> dict[str, str]:
    """Without the trace of `own_process`."""
    return {name: value for name, value in {**environ, _NO_PLUGINS: _given}.items() if value is not None}


@contextlib.contextmanager
def absent(name: str) -> Iterator[None]:
    """A library that is imported meanwhile takes this optional dependency for missing."""
    cast(Any, sys.modules).setdefault(name, None)
    try:
        yield
    finally:
        if sys.modules[name] is None:
            del sys.modules[name]


def bare_package(name: str) -> None:
    """Let this package's modules be imported without running its __init__, if the process is ours."""
    if _ours and name not in sys.modules and (spec := importlib.util.find_spec(name)):
        sys.modules[name] = importlib.util.module_from_spec(spec)
