"""From a flow to its audit record. Text that came from traffic is bounded, and dropped if it holds a secret."""

import time
from datetime import UTC, datetime

from dsh_egress.engine.flow import Flow
from dsh_egress.model.record import Record
from dsh_egress.model.verdict import FAILURES
from dsh_egress.secrets.tripwire import Tripwire

_WITHHELD = "[withheld]"
# With these a line stays under 4 KiB, up to which writes of several workers to one pipe do not mix.
_PATH, _NAME, _NAMES = 512, 80, 12


def record_of(flow: Flow, tripwire: Tripwire) -> Record:
    verdict, request = flow.verdict, flow.request
    address = verdict.address or flow.address
    record = Record(
        time=datetime.fromtimestamp(flow.started, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        verdict="error" if verdict.reason in FAILURES else verdict.word,
        reason=verdict.reason,
        rule=verdict.rule,
        policy=flow.policy,
        client=flow.client,
        address=str(address) if address else None,
        status=flow.status,
        bytes_out=flow.bytes_out,
        bytes_in=flow.bytes_in,
        duration_ms=round((time.time() - flow.started) * 1000, 1),
        aborted=not flow.finished,
        message=verdict.why or None,
        remedy=verdict.remedy or None,
    )

    def safe(text: str, size: int) -> str:
        return _WITHHELD if tripwire.secret_in(text.encode()) else text[:size]

    if flow.removed:
        record.removed = tuple(safe(name, _NAME) for name in flow.removed[:_NAMES])
    record.unfilled = tuple(name[:_NAME] for name in flow.unfilled[:_NAMES])
    if request:
        record.method, record.host, record.port = request.method or "CONNECT", request.host.text, request.port
        record.path = request.path if request.method else None
        texts = f"{record.method} {record.host} {record.path} {record.message}"
        if tripwire.secret_in(texts.encode()):
            record.message, record.remedy = record.message and safe(record.message, len(record.message)), None
            parts = [record.method, record.host, record.path or ""]
            cleaned = [safe(part, len(part)) for part in parts]
            # One that is split between them shows in none alone.
            record.method, record.host, record.path = cleaned if cleaned != parts else [_WITHHELD] * 3
        record.method, record.path = record.method[:_NAME], record.path and record.path[:_PATH]
    return record
