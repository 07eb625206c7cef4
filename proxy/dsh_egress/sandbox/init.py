"""The command's parent, and process 1 of its namespace: `python -I -S init.py CHANNEL PID`.

It is a fresh program, so that nothing which `run` knows is in a process that the command can see. It reports
each wait status of the command, and passes on the signals that `run` gets.
"""

import os
import select
import signal
import sys

# The kernel drops a pending stop when a continue comes, and the reverse. So must we, or a quick `fg` is undone.
_CANCELLED_BY: dict[int, int] = {signal.SIGTSTP: signal.SIGCONT, signal.SIGCONT: signal.SIGTSTP}


def main(channel: int, command: int) -> None:
    wakeups, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
            if ended[0] == command:
                os.write(channel, ended[1].to_bytes(4))
                if not os.WIFSTOPPED(ended[1]):
                    return
        if channel not in select.select([channel, wakeups], [], [])[0]:
            os.read(wakeups, 256)
        elif not (request := os.read(channel, 1)):
            os.kill(command, signal.SIGKILL)  # `run` was killed
            return
        elif _CANCELLED_BY.get(request[0]) not in signal.sigpending():
            # A signal that we got too went to the whole process group, as Ctrl-C does: the command has it.
            to_group = request[0] in signal.sigpending() and signal.sigwait([request[0]])
            if not (to_group and os.getpgid(command) == os.getpgid(0)):
                os.kill(command, request[0])


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
