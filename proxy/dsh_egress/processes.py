"""Child processes that run our own code."""

import contextlib
import gc
import os
import pickle
import signal
import threading
import warnings
from collections.abc import Callable
from typing import cast

from dsh_egress.messages import UserError, explain, locate, say
from dsh_egress.model import limits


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


def in_child[Result](work: Callable[[], Result]) -> Result:
    """What `work` returns or raises in a child, which has a copy of our memory and none of our descriptors."""
    reader, writer = os.pipe()

    def report() -> None:
        gc.disable()  # a collection would copy every page
        signal.set_wakeup_fd(-1)
        os.closerange(0, writer)
        os.closerange(writer + 1, os.sysconf("SC_OPEN_MAX"))
        os.nice(10)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        signal.alarm(limits.CHILD_SECONDS)
        try:
            outcome: tuple[Result | None, Exception | None] = work(), None
        except Exception as error:
            outcome = None, error
        with open(writer, "wb") as pipe:
            pickle.dump(outcome, pipe, pickle.HIGHEST_PROTOCOL)

    with open(reader, "rb") as pipe:
        try:
            pid = fork(report)
        finally:
            os.close(writer)
        try:
            result, error = pickle.load(pipe)  # only our own child writes to it
        except (EOFError, pickle.UnpicklingError):
            raise ChildProcessError("the process that read it was killed, or ran out of time") from None
        finally:
            pipe.close()
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
    if error:
        raise error
    return cast(Result, result)


def stop_with_parent(lifeline: int) -> None:
    """Send ourselves SIGTERM once the pipe's other end, which only the parent holds, is closed."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
