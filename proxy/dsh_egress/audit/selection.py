"""Chooses records by `--run`, `--since` and `--host`."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from dsh_egress.audit.reader import STANDARD_INPUT, Reader, latest_run
from dsh_egress.messages import UserError
from dsh_egress.model.host import Host, Malformed, parse_host
from dsh_egress.model.pattern import parse_pattern
from dsh_egress.model.record import Record

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def selector(reader: Reader, run: str | None, since: str | None, host: str | None) -> Callable[[Record], bool]:
    if run == "last":
        if STANDARD_INPUT in reader.paths:
            raise UserError("standard input cannot be read twice: give --run an id, not `last`")
        records = (latest_run(reader.files[-1]) if len(reader.logs) == 1 else []) or Reader(*reader.paths).records()
        if not (run := max((record.run for record in records if record.run), default=None)):
            raise UserError(f"{reader.paths[0]} holds no record of a `run`")
    start = _moment(since) if since else ""
    try:
        pattern = parse_pattern(host) if host else None
    except Malformed as error:
        raise UserError(f"--host: {error}") from None

    def is_wanted(record: Record) -> bool:
        if (run and record.run != run) or record.time < start:
            return False
        return pattern is None or (record.host is not None and pattern.matches(_host_of(record.host)))

    return is_wanted


def _host_of(text: str) -> Host:
    try:
        return parse_host(text)
    except Malformed:
        return Host(text)


def _moment(text: str) -> str:
    """In the form of a record's time, which sorts as text."""
    try:
        if ago := re.fullmatch(r"(\d+) ?([smhdw])", text.strip().lower()):
            moment = datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: int(ago[1])})
        else:
            moment = datetime.fromisoformat(text.strip()).astimezone(UTC)
    except (ValueError, OverflowError):
        raise UserError("--since takes a time ago, such as 30m, 2h or 7d, or a date, such as 2027-01-31") from None
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
