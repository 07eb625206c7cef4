"""The `dsh-egress` command."""

import contextlib
import gc
import importlib
import os
import sys
from typing import NoReturn

from dsh_egress.imports import own_process
from dsh_egress.messages import UserError, explain, locate, say


def main() -> NoReturn:
    if sys.platform == "win32":
        sys.exit("dsh-egress: Windows is not supported. Install it, and DSH, inside WSL2.")
    # Otherwise the audit log could be opened as a standard stream that the caller had closed.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    sys.stdout, sys.stderr = sys.stdout or os.fdopen(1, "w"), sys.stderr or os.fdopen(2, "w")
    gc.disable()  # start-up makes many objects and no garbage; whatever runs for long enables it again
    own_process()
    try:
        from dsh_egress.cli.parser import parse

        arguments, settings = parse(sys.argv[1:])
        module, function = arguments.handler.split(".")
        status = getattr(importlib.import_module(f"dsh_egress.cli.{module}"), function)(arguments, settings)
        sys.stdout.flush()
    except BrokenPipeError:
        status = 141  # as if by SIGPIPE: `| head` has seen enough
    except KeyboardInterrupt:
        status = 130
    except (UserError, OSError) as error:
        say(explain(error))
        status = 2
    except Exception as error:
        say(locate(error))
        status = 2
    with contextlib.suppress(OSError):
        sys.stdout.flush()  # what was printed before an error
    os._exit(status)
