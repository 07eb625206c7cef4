"""Where a proxy's records go: the audit file, and from there to each sink."""

import time
from collections.abc import Mapping
from pathlib import Path

import msgspec

from dsh_egress.audit.delivery import Delivery, Send
from dsh_egress.audit.file import AuditFile
from dsh_egress.model import limits
from dsh_egress.model.record import Record

USUAL_NAME = "audit.jsonl"


class AuditLog:
    def __init__(self, path: Path, max_bytes: int | None, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._files = [AuditFile(path, max_bytes, state_dir / "last-record")]
        self._deliveries: dict[str, Delivery] = {}
        self._encode = msgspec.json.Encoder().encode

    def append(self, record: Record) -> None:
        line = self._encode(record)
        for file in self._files:
            file.append(line)

    def writable(self) -> bool:
        return all(map(AuditFile.writable, self._files))

    def reopen(self) -> None:
        for file in self._files:
            file.reopen()

    def deliver_to(self, sinks: Mapping[str, Send]) -> None:
        """By name. They are fed from the disk, so a log that is a pipe is also written to the state directory."""
        if sinks and not self._files[-1].is_regular:
            self._files.append(AuditFile(self._state_dir / USUAL_NAME, limits.AUDIT_FILE_BYTES))
        file = self._files[-1]
        for name in self._deliveries.keys() - sinks.keys():
            self._deliveries.pop(name).stop()
        for name, send in sinks.items():
            if name not in self._deliveries:
                self._deliveries[name] = Delivery(name, send, file.path.absolute(), self._state_dir / "sinks")
            self._deliveries[name].send = send
        file.is_needed = lambda old: any(delivery.needs(old) for delivery in self._deliveries.values())

    @property
    def backlog_bytes(self) -> int:
        """Of the sink that is furthest behind."""
        return max((delivery.backlog_bytes for delivery in self._deliveries.values()), default=0)

    def finish(self) -> None:
        deadline = time.monotonic() + limits.LAST_RECORDS_SECONDS
        for file in self._files:
            file.finish(deadline)
        for delivery in self._deliveries.values():
            delivery.stop()
        for delivery in self._deliveries.values():
            delivery.wait(deadline)
