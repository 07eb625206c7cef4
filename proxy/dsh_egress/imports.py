"""Keeps pydantic from loading plugins into our own command."""

import os
from collections.abc import Mapping

_NO_PLUGINS = "PYDANTIC_DISABLE_PLUGINS"
_given = os.environ.get(_NO_PLUGINS)


def own_process() -> None:
    """Finding plugins reads every installed package, and one that is found is shown our settings."""
    os.environ[_NO_PLUGINS] = "1"


def as_given(environ: Mapping[str, str]) -> dict[str, str]:
    """Without the trace of `own_process`."""
    return {name: value for name, value in {**environ, _NO_PLUGINS: _given}.items() if value is not None}
