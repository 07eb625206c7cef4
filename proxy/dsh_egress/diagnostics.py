"""What a running proxy says about itself, through structlog: lines to read, or JSON for a log collector."""

import contextlib
import os
import select
from collections.abc import MutableMapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from dsh_egress.messages import locate, say

LEVELS = ("debug", "info", "warning", "error")


@dataclass
class _Options:
    level: str = "info"
    as_json: bool = False


_options = _Options()


def configure(level: str, as_json: bool) -> None:
    _options.level, _options.as_json = level, as_json


def debug(event: str, **fields: object) -> None:
    _log("debug", event, fields)


def info(event: str, **fields: object) -> None:
    _log("info", event, fields)


def warning(event: str, **fields: object) -> None:
    _log("warning", event, fields)


def error(event: str, **fields: object) -> None:
    _log("error", event, fields)


def fault(exception: Exception, consequence: str) -> None:
    """A fault of ours or of an addon. Its text may quote traffic, so the traceback is shown only at debug."""
    fields = {"exc_info": exception} if _options.level == "debug" else {}
    error(f"{locate(exception)}; {consequence}", **fields)


def _log(level: str, event: str, fields: dict[str, object]) -> None:
    if LEVELS.index(level) >= LEVELS.index(_options.level):
        getattr(_logger(_options.as_json), level)(event, **fields)


class _StandardError:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json

    def msg(self, line: str) -> None:
        """A line is dropped if nobody reads them, since waiting would stop every client."""
        if not select.select([], [2], [], 0)[1]:
            return
        if self._as_json:
            with contextlib.suppress(OSError):
                os.write(2, f"{line}\n".encode())
        else:
            say(line)

    debug = info = warning = error = msg


def _readable(_: object, __: str, fields: MutableMapping[str, Any]) -> str:
    details = [f"{name}={value}" for name, value in fields.items() if name not in ("event", "exception")]
    return "\n".join(filter(None, [" ".join([fields["event"], *details]), fields.get("exception")]))


@cache
def _logger(as_json: bool) -> Any:
    import structlog  # with the first message: it is slow to load, and most runs have nothing to say

    steps = structlog.processors
    rendering = [steps.add_log_level, steps.TimeStamper("iso"), steps.JSONRenderer()] if as_json else [_readable]
    return structlog.BoundLogger(_StandardError(as_json), [steps.format_exc_info, *rendering], {})
