"""`log` and `report`."""

import contextlib
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from datetime import datetime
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
from dsh_egress.messages import UserError, printable
from dsh_egress.model import limits
from dsh_egress.model.record import Record

_MOST_PROBLEMS = 50
_COLOURS = {"allow": "32", "deny": "1;31", "error": "33", "report": "33", "quiet": "2"}


def log(arguments: Namespace, settings: Settings) -> int:
    reader = reader_of(arguments, settings)
    if arguments.verify:
        return 0 if all([_verify(log, settings.state_dir) for log in reader.logs]) else 1  # noqa: C419  (each prints its result)
    console = Console()
    coloured = console.is_terminal and not console.no_color
    is_wanted = selector(reader, arguments.run, arguments.since, arguments.host)
    for record in filter(is_wanted, reader.records(follow=arguments.follow)):
        if not arguments.denied or (record.reason and record.verdict != "error"):
            text = json.dumps(msgspec.structs.asdict(record)) if arguments.json else "\n".join(_lines(record, coloured))
            print(text, flush=arguments.follow)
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


def _lines(record: Record, coloured: bool) -> Iterator[str]:
    def paint(style: str, text: str) -> str:
        return f"\x1b[{_COLOURS.get(style, '0')}m{printable(text)}\x1b[0m" if coloured else printable(text)

    moment = record.time
    with contextlib.suppress(ValueError, OverflowError):
        moment = f"{datetime.fromisoformat(moment).astimezone():%m-%d %H:%M:%S}"
    if not record.is_request:
        yield f"{paint('quiet', moment)} {paint('report', f'{record.verdict:<6}')} {printable(record.message or '')}"
        return
    word = "report" if record.verdict == "allow" and record.reason else record.verdict
    sizes = [f"{name} {decimal(size)}" for name, size in (("sent", record.bytes_out), ("got", record.bytes_in)) if size]
    details = ", ".join([*sizes, f"{record.duration_ms:.0f} ms", *(["aborted"] if record.aborted else [])])
    request = printable(f"{record.status or '---'} {record.method or '?'} {record.destination}{record.path or ''}")
    yield f"{paint('quiet', moment)} {paint(word, f'{word:<6}')} {request}  {paint('quiet', details)}"
    indent = " " * 22
    if record.reason:
        yield indent + paint(word, record.reason) + printable(f": {record.message or ''}")
    if record.remedy:
        yield indent + printable(f"to allow it: {record.remedy}")
    if record.removed:
        yield indent + paint("quiet", "removed " + ", ".join(record.removed))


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
