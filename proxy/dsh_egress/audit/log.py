"""Turns records into lines of the audit file."""

import msgspec
import structlog

from dsh_egress.audit.file import AuditFile
from dsh_egress.audit.record import Record


class AuditLog:
    def __init__(self, file: AuditFile) -> None:
        self.file = file
        render = structlog.processors.JSONRenderer(lambda fields, **_: msgspec.json.encode(fields))
        self._logger = structlog.BoundLogger(file, [render], {})

    def write(self, record: Record) -> None:
        self._logger.msg(**msgspec.structs.asdict(record))
