"""Lines of the log as an OTLP export, and as syslog frames. Either carries each line whole, so it can be verified."""

import contextlib
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import msgspec

from dsh_egress import __version__

_SERVICE = "dsh-egress"
_FACILITY = 13  # log audit
_SYSLOG_SEVERITY = {"deny": 4, "error": 3}
_OTLP_SEVERITY = {"deny": (13, "WARN"), "error": (17, "ERROR")}


def syslog_frames(lines: list[bytes]) -> bytes:
    """RFC 5424 messages, counted as RFC 5425 says."""
    frames = []
    for line, record in _records(lines):
        priority = 8 * _FACILITY + _SYSLOG_SEVERITY.get(record["verdict"], 6)
        time, machine, verdict = (_word(record.get(name)) for name in ("time", "machine", "verdict"))
        message = f"<{priority}>1 {time} {machine} {_SERVICE} - {verdict} - ".encode() + line
        frames.append(b"%d %s" % (len(message), message))
    return b"".join(frames)


def otlp_export(lines: list[bytes]) -> bytes:
    """An ExportLogsServiceRequest. Each field of a record is also an attribute, under its own name."""
    from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

    export = ExportLogsServiceRequest()
    resource = export.resource_logs.add()
    resource.resource.attributes.add(key="service.name").value.string_value = _SERVICE
    scope = resource.scope_logs.add()
    scope.scope.name, scope.scope.version = _SERVICE, __version__
    for line, record in _records(lines):
        entry: Any = scope.log_records.add()
        entry.severity_number, entry.severity_text = _OTLP_SEVERITY.get(record["verdict"], (9, "INFO"))
        entry.body.string_value = line.decode()
        with contextlib.suppress(ValueError, TypeError, KeyError):
            entry.time_unix_nano = round(datetime.fromisoformat(record["time"]).timestamp() * 1000) * 1_000_000
        for name, value in record.items():
            if value not in (None, []):
                _set(entry.attributes.add(key=name).value, value)
    return bytes(export.SerializeToString())


def _set(target: Any, value: object) -> None:
    if isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int) and abs(value) < 1 << 63:
        target.int_value = value
    elif isinstance(value, float):
        target.double_value = value
    elif isinstance(value, list):
        for item in value:
            _set(target.array_value.values.add(), item)
    else:
        target.string_value = str(value)


def _records(lines: list[bytes]) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """A torn line is left out: its record was written again."""
    for line in lines:
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            if isinstance((record := msgspec.json.decode(line, type=dict[str, Any])).get("verdict"), str):
                yield line, record


def _word(value: object) -> str:
    return value if isinstance(value, str) and re.fullmatch(r"[!-~]{1,255}", value) else "-"
