"""`accept`."""

import difflib
import sys
from argparse import Namespace
from pathlib import Path

from dsh_egress.config.settings import Settings, is_inside_run
from dsh_egress.config.startup import load_startup
from dsh_egress.messages import UserError, printable


def accept(_: Namespace, settings: Settings) -> int:
    if is_inside_run():
        raise UserError("the user must run `dsh-egress accept` outside `run`")
    startup = load_startup(settings, personal=True)
    if not (accepted := startup.accepted):
        return 0
    current = startup.sources.project_texts(with_earlier=False)
    lines = [f"{name} changed while a command ran" for name in accepted.changed]
    lines += [f"new for {subject}: {place}" for subject, places in accepted.pending.items() for place in places]
    for path, versions in startup.sources.earlier.items():
        before, after = versions[-1].data.decode("latin-1"), "".join(current[path])
        lines += difflib.unified_diff(before.splitlines(), after.splitlines(), path, path, "before", "now", lineterm="")
    if not lines:
        print("nothing is waiting to be accepted here")
        return 0
    print("\n".join(printable(line.expandtabs()) for line in lines))
    if sys.stdin.isatty() and input("Accept all of this? [y/N] ").strip().lower() not in ("y", "yes"):
        return 1
    accepted.accept(Path.cwd(), current)
    print("accepted")
    return 0
