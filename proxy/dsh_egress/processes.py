"""Child processes that run our own code."""

import os
import signal
import threading
import warnings
from collections.abc import Callable

from dsh_egress.messages import UserError, explain, locate, say


def fork(work: Callable[[], object]) -> int:
    """Run `work` in a child, which never returns into the caller's code."""
    with warnings.catch_warnings(action="ignore"):  # about a policy download that timed out in its thread
        pid = os.fork()
    if pid:
        return pid
    status = 2
    try:
        work()
        status = 0
    except (UserError, OSError) as error:
        say(explain(error))
    except Exception as error:
        say(locate(error))
    finally:
        os._exit(status)


def stop_with_parent(lifeline: int) -> None:
    """Send ourselves SIGTERM once the pipe's other end, which only the parent holds, is closed."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
