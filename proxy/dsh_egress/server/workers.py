"""Runs several workers on one listening socket, and replaces any that dies."""

import contextlib
import gc
import os
import signal
import socket
import time
from collections.abc import Callable
from functools import partial

from dsh_egress import diagnostics
from dsh_egress.config.sources import Sources
from dsh_egress.messages import UserError
from dsh_egress.net.kept_authority import KeptAuthority
from dsh_egress.processes import fork, stop_with_parent
from dsh_egress.server.listening import LAST_CALL_SECONDS, turn_away

SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_STEADY_SECONDS = 10  # a worker that lived this long is replaced at once
_LONGEST_PAUSE_SECONDS = 30


class _BackOff:
    """Doubles the pause for a worker that keeps dying at start."""

    def __init__(self) -> None:
        self._started_at = self.due_at = 0.0
        self._failures = 0

    def note_start(self) -> None:
        self._started_at = time.monotonic()

    def note_end(self) -> int:
        """Returns the pause, in seconds."""
        now = time.monotonic()
        self._failures = self._failures + 1 if now - self._started_at < _STEADY_SECONDS else 0
        pause = 0 if self._failures <= 1 else min(1 << (self._failures - 2), _LONGEST_PAUSE_SECONDS)
        self.due_at = now + pause
        return pause


def supervise(
    count: int, work: Callable[[int], None], sources: Sources, authority: KeptAuthority, listener: socket.socket
) -> int:
    lifeline, held = os.pipe()
    workers: dict[int, int] = {}  # process id -> number
    received: list[int] = []
    back_offs = [_BackOff() for _ in range(count)]

    def worker(number: int) -> None:
        os.close(held)
        sources.tell = diagnostics.warning if number == 0 else lambda _: None  # one voice is enough
        stop_with_parent(lifeline)
        work(number)

    def signal_all(number: int) -> None:
        for pid in workers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    for caught in SIGNALS:
        signal.signal(caught, lambda number, _: received.append(number))
    sources.tell = lambda _: None
    gc.enable()
    try:
        while not {signal.SIGTERM, signal.SIGINT} & set(received):
            authority.current().require_valid()
            forced = signal.SIGHUP in received
            if forced:
                received.remove(signal.SIGHUP)
                signal_all(signal.SIGHUP)
            for pid in list(workers):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    number = workers.pop(pid)
                    pause, code = back_offs[number].note_end(), os.waitstatus_to_exitcode(status)
                    diagnostics.error(f"worker {number} ended ({code}); starting another in {pause} s")
            # A replacement must start from the last good policy, and from no download that is half done.
            due = {number for number in range(count) if back_offs[number].due_at <= time.monotonic()}
            missing = due - set(workers.values())
            sources.refresh(forced)
            if missing:
                sources.settle()
            signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            for number in missing:
                back_offs[number].note_start()
                workers[fork(partial(worker, number))] = number
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
            time.sleep(LAST_CALL_SECONDS / 2)
    except UserError as error:
        diagnostics.error(str(error))
        return 2
    finally:
        turn_away(listener)
        listener.close()
        signal_all(signal.SIGTERM)
        for pid in workers:
            os.waitpid(pid, 0)
    return 0
