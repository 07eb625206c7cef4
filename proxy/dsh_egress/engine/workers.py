"""Runs several workers on one listening socket, and replaces any that dies."""

import contextlib
import gc
import os
import signal
import socket
import time
from collections.abc import Callable
from functools import partial

from dsh_egress.config.sources import Sources
from dsh_egress.engine.authority import Authority
from dsh_egress.engine.listening import LAST_CALL_SECONDS, turn_away
from dsh_egress.messages import UserError, say
from dsh_egress.processes import fork, stop_with_parent

SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


def supervise(
    count: int, work: Callable[[int], None], sources: Sources, authority: Authority, listener: socket.socket
) -> int:
    lifeline, held = os.pipe()
    workers: dict[int, int] = {}  # process id -> number
    received: list[int] = []

    def worker(number: int) -> None:
        os.close(held)
        sources.tell = say if number == 0 else lambda _: None  # one voice is enough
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
            authority.require_valid()
            forced = signal.SIGHUP in received
            if forced:
                received.remove(signal.SIGHUP)
                signal_all(signal.SIGHUP)
            for pid in list(workers):
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    say(f"worker {workers.pop(pid)} ended ({os.waitstatus_to_exitcode(ended[1])}); starting another")
            # A replacement must start from the last good policy, and from no download that is half done.
            missing = set(range(count)) - set(workers.values())
            sources.refresh(forced)
            if missing:
                sources.settle()
            signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            for number in missing:
                workers[fork(partial(worker, number))] = number
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
            time.sleep(LAST_CALL_SECONDS / 2)
    except UserError as error:
        say(str(error))
        return 2
    finally:
        turn_away(listener)
        listener.close()
        signal_all(signal.SIGTERM)
        for pid in workers:
            os.waitpid(pid, 0)
    return 0
