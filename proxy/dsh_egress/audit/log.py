"""Turns records into lines of the audit file."""

import msgspec

from dsh_egress.audit.file import AuditFile
from dsh_egress.imports import absent
from dsh_egress.model.record import Record

with absent("rich"):  # for its console renderer
    import structlog


class AuditLog:
    def __init__(self, file: AuditFile) -> None:
        self.file = file
        render = structlog.processors.JSONRenderer(lambda fields, **_: msgspec.json.encode(fields))
        self._logger = structlog.BoundLogger(file, [render], {})

    def write(self, record: Record) -> None:
        self._logger.msg(**msgspec.structs.asdict(record))
