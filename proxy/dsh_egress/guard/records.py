"""From a flow to its audit record. Text that came from traffic is bounded, and dropped if it holds a secret."""

import time
from functools import lru_cache

from dsh_egress.guard.state import FlowState
from dsh_egress.model.act import Deed
from dsh_egress.model.addresses import is_loopback, unwrapped
from dsh_egress.model.host import Address
from dsh_egress.model.record import Record, RecordOrigin
from dsh_egress.model.verdict import FAILURES
from dsh_egress.secrets.tripwire import Tripwire

WITHHELD = "[withheld]"
_PATH, _REMEDY, _NAME, _NAMES = 512, 700, 80, 12


def record_of(state: FlowState, tripwire: Tripwire, origin: RecordOrigin) -> Record:
    verdict, request = state.verdict, state.request
    address = verdict.address or state.address
    second, millisecond = divmod(int(state.started * 1000), 1000)
    record = Record(
        time=f"{_to_the_second(second)}.{millisecond:03}Z",
        verdict="error" if verdict.reason in FAILURES else verdict.word,
        reason=verdict.reason,
        rule=verdict.rule,
        policy=state.policy,
        client=state.client.name,
        address=_text_of(address) if address else None,
        status=state.status,
        bytes_out=state.bytes_out,
        bytes_in=state.bytes_in,
        duration_ms=round((time.time() - state.started) * 1000, 1),
        aborted=not state.is_finished,
        message=verdict.why[:_REMEDY] or None,
        remedy=verdict.remedy if 0 < len(verdict.remedy) <= _REMEDY else None,
        run=origin.run,
        user=state.client.name if state.client.login else origin.user,
        machine=_machine_of(state.client.address, origin),
        project=origin.project,
        repository=origin.repository,
        credentials=state.credentials[:_NAMES],
        charged=state.charged,
        approval=state.approval,
    )
    if state.removed:
        record.removed = tuple(_safe(name, tripwire)[:_NAME] for name in state.removed[:_NAMES])
    if state.unfilled:
        record.unfilled = tuple(name[:_NAME] for name in state.unfilled[:_NAMES])
    if state.is_described:
        record.method, record.host, record.port = request.method or "CONNECT", request.host.text, request.port
        record.path = request.path if request.method else None
        if request.method:
            is_model = state.to_model and request.act.deed is not Deed.PROVIDER_FETCH
            record.act = "model" if is_model else "read" if request.act.is_read else "send"
        record.redirect = state.redirect and _safe(state.redirect, tripwire)
        _withhold_secrets(record, tripwire)
        record.method, record.path = record.method[:_NAME], record.path and record.path[:_PATH]
    return record


@lru_cache(maxsize=1024)
def _machine_of(address: Address | None, origin: RecordOrigin) -> str:
    """Where the request was made, which for a gateway's client is not here."""
    return origin.machine if origin.run or address is None or is_loopback(address) else str(unwrapped(address))


def _withhold_secrets(record: Record, tripwire: Tripwire) -> None:
    parts = [record.method or "", record.host or "", record.path or ""]
    if not tripwire.secret_in(" ".join([*parts, record.message or "", record.remedy or ""]).encode()):
        return
    record.message, record.remedy = record.message and _safe(record.message, tripwire), None
    cleaned = [_safe(part, tripwire) for part in parts]
    if cleaned == parts:  # it is split between them, and shows in none alone
        cleaned = [WITHHELD] * len(parts)
    record.method, record.host, record.path = cleaned


def _safe(text: str, tripwire: Tripwire) -> str:
    return WITHHELD if tripwire.secret_in(text.encode()) else text


@lru_cache(maxsize=8)
def _to_the_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


_text_of = lru_cache(maxsize=1024)(str)
