"""`log` and `report`."""

import json
import re
import sys
from argparse import Namespace
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from pathlib import Path

import msgspec
from rich.console import Console
from rich.filesize import decimal

from dsh_egress.audit.chain import Verification
from dsh_egress.audit.log import USUAL_NAME
from dsh_egress.audit.reader import STANDARD_INPUT, numbered_lines
from dsh_egress.audit.selection import selector
from dsh_egress.cli.options import reader_of
from dsh_egress.config.settings import Settings
from dsh_egress.messages import UserError, printable, say
from dsh_egress.model import limits
from dsh_egress.model.record import Record

_MOST_PROBLEMS = 50
_FRACTION = re.compile(r"\.\d+")
_NEXT_LINE = "\n" + " " * 22
_COLOURS = {"allow": "32", "deny": "1;31", "error": "33", "report": "33", "quiet": "2"}


def log(arguments: Namespace, settings: Settings) -> int:
    reader = reader_of(arguments, settings)
    if arguments.verify:
        return 0 if all([_verify(log, settings.state_dir) for log in reader.logs]) else 1  # noqa: C419  (each prints its result)
    console = Console()
    coloured = console.is_terminal and not console.no_color
    is_wanted = selector(reader, arguments.run, arguments.since, arguments.host)
    paint, record = _in_colour if coloured else _plain, None
    for record in filter(is_wanted, reader.records(follow=arguments.follow)):
        if not arguments.denied or (record.reason and record.verdict != "error"):
            sys.stdout.write(_as_json(record) if arguments.json else _as_text(record, paint))
            if arguments.follow:
                sys.stdout.flush()
    if arguments.run and not record:
        say(f"no record of run {arguments.run} matches")
    return 0


def _verify(log: list[Path], state_dir: Path) -> bool:
    found, problems = Verification(), 0
    for problems, problem in enumerate(found.problems(numbered_lines(log)), 1):
        if problems <= _MOST_PROBLEMS:
            print(printable(problem))
    # Any other log may be an extract, or be rotated by another program.
    is_ours = log[-1].resolve() == (state_dir / USUAL_NAME).resolve()
    if found.first > 1 and is_ours and sum(file.stat().st_size > 0 for file in log[:-1]) < limits.AUDIT_FILES:
        problems += 1
        print(printable(f"{log[0]}: it begins at record {found.first}, and rotation has not dropped a file yet"))
    if not found.last:
        print(printable(f"{log[-1]}: no record is chained, so nothing can be verified"))
        return False
    others = [f"{n:,} {what}" for n, what in ((found.older, "older and unchained"), (found.torn, "torn")) if n]
    outcome = f"{problems:,} problem(s) in" if problems else "verified"
    span = f"records {found.first} to {found.last.seq}" + "".join(f", with {text}" for text in others)
    print(printable(f"{log[-1]}: {outcome} {span}; the last digest is {found.last.digest.decode()}"))
    return not problems


def _as_json(record: Record) -> str:
    """In ASCII, so that it cannot drive a terminal. Only the slower of the two encoders escapes other characters."""
    text = msgspec.json.encode(record).decode()
    return (
        text if text.isascii() and "\x7f" not in text else json.dumps(json.loads(text), separators=(",", ":"))
    ) + "\n"


def _as_text(record: Record, paint: Callable[[str, str], str]) -> str:
    moment = paint("quiet", _local_time(_FRACTION.sub("", record.time, 1)))
    if not record.is_request:
        return f"{moment} {paint('report', f'{record.verdict:<6}')} {printable(record.message or '')}\n"
    word = "report" if record.verdict == "allow" and record.reason else record.verdict
    details = f"sent {decimal(record.bytes_out)}, " if record.bytes_out else ""
    details += f"got {decimal(record.bytes_in)}, " if record.bytes_in else ""
    details += f"{record.duration_ms:.0f} ms{', aborted' if record.aborted else ''}"
    request = printable(f"{record.status or '---'} {record.method or '?'} {record.destination}{record.path or ''}")
    lines = [f"{moment} {paint(word, f'{word:<6}')} {request}  {paint('quiet', details)}"]
    if record.reason:
        lines.append(paint(word, record.reason) + printable(f": {record.message or ''}"))
    if record.remedy:
        lines.append(printable(f"to allow it: {record.remedy}"))
    if record.removed:
        lines.append(paint("quiet", "removed " + ", ".join(record.removed)))
    return _NEXT_LINE.join(lines) + "\n"


def _plain(_: str, text: str) -> str:
    return printable(text)


def _in_colour(style: str, text: str) -> str:
    return f"\x1b[{_COLOURS.get(style, '0')}m{printable(text)}\x1b[0m"


@lru_cache(maxsize=64)
def _local_time(moment: str) -> str:
    try:
        return f"{datetime.fromisoformat(moment).astimezone():%m-%d %H:%M:%S}"
    except (ValueError, OverflowError):
        return moment


def report(arguments: Namespace, settings: Settings) -> int:
    from rich.progress import Progress

    from dsh_egress.audit.report import render

    reader, output = reader_of(arguments, settings), Path(arguments.output)
    files = [file for file in reader.files if file != STANDARD_INPUT]
    if output.exists() and any(map(output.samefile, files)):
        raise UserError(f"{output} is the audit log itself: choose another --output")
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("reading", total=sum(file.stat().st_size for file in files) or None)
        is_wanted = selector(reader, arguments.run, arguments.since, arguments.host)
        page = render(filter(is_wanted, reader.records(lambda size: progress.advance(task, size))))
    output.write_text(page, "utf-8")
    print(printable(f"wrote {output}"))
    return 0
