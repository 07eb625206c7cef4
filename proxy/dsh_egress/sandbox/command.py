"""The command's life. It stays in our process group, so the terminal treats it as it would without us."""

import contextlib
import errno
import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from dsh_egress.messages import say
from dsh_egress.processes import fork
from dsh_egress.sandbox.recognise import require_version

_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGTSTP,
    signal.SIGCONT,
}
_HELD = {*_PASSED_ON, signal.SIGCHLD, signal.SIGTTIN, signal.SIGTTOU}


class Command:
    def __init__(
        self,
        argv: Sequence[str],
        environ: Mapping[str, str],
        versions: Mapping[str, Sequence[str]],
        wrapper: Sequence[str] = (),
    ) -> None:
        """From here on signals wait, in this process and those it forks, until each is ready for them."""
        self._argv, self._environ, self._versions, self._wrapper = argv, environ, versions, wrapper
        self.channel, self._init_end = socket.socketpair()
        self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no status can be had
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HELD)

    def start(self) -> NoReturn:
        """In the process that becomes init. Nothing runs until `release`."""
        self.channel.close()
        if not self._init_end.recv(1):
            os._exit(2)
        replaced, while_ours = os.pipe()

        def run() -> None:
            os.close(while_ours)
            os.read(replaced, 1)  # until our parent's memory and arguments are gone
            self._execute()

        pid = fork(run)
        self._init_end.set_inheritable(True)
        init = [str(Path(__file__).with_name("init.py")), str(self._init_end.fileno()), str(pid)]
        os.execve(sys.executable, [sys.executable, "-I", "-S", *init], self._environ)

    def close(self) -> None:
        """In a process that will not become init."""
        self._init_end.close()

    def release(self) -> None:
        self.channel.send(b"\0")

    def wait(self, on_child: Callable[[], None]) -> int | None:
        """The command's wait status, or None if it never started."""
        wakeups, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        caught = {*_PASSED_ON, signal.SIGCHLD}
        for number in caught:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, caught)
        with contextlib.suppress(ConnectionError):
            while True:
                if wakeups in select.select([self.channel.fileno(), wakeups], [], [])[0]:
                    with contextlib.suppress(ConnectionError):  # its last status may still be waiting
                        self.channel.sendall(to_pass_on(os.read(wakeups, 256)))
                    on_child()
                elif not (report := self.channel.recv(4)):
                    break
                elif os.WIFSTOPPED(status := int.from_bytes(report)):
                    _suffer(os.WSTOPSIG(status))
                else:
                    return status
        return None

    def _execute(self) -> None:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        if self._versions:
            require_version(self._wrapper, self._argv, self._environ, self._versions)
        signal.signal(signal.SIGCHLD, self._on_child)
        argv = [*self._wrapper, *self._argv]
        try:
            os.execvpe(argv[0], argv, self._environ)
        except OSError as error:
            if error.errno == errno.ENOEXEC:  # a script with no #! line, which a shell would run
                os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *argv], self._environ)
            missing = isinstance(error, FileNotFoundError)
            say(f"{argv[0]}: {'command not found' if missing else error.strerror}")
            if missing and argv[0] == "dsh":
                say("to install DSH: npm install --global @deepseek-ai/dsh")
            os._exit(127 if missing else 126)


def to_pass_on(numbers: bytes) -> bytes:
    """Of signals that came together."""
    unwanted = {signal.SIGCHLD}
    if signal.SIGCONT in numbers:  # handlers can nest, and so show a stop after the continue that ended it
        unwanted.add(signal.SIGTSTP)
    return bytes(number for number in numbers if number not in unwanted)


def exit_status(status: int) -> int:
    """A command that a signal ended takes us with it, so that a shell's loop stops on Ctrl-C."""
    if os.WIFSIGNALED(status):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _suffer(os.WTERMSIG(status))
        return 128 + os.WTERMSIG(status)
    return os.WEXITSTATUS(status)


def _suffer(number: int) -> None:
    """Take a signal's default action. After a stop, this returns when we are continued."""
    catchable = number not in (signal.SIGKILL, signal.SIGSTOP)
    handler = signal.signal(number, signal.SIG_DFL) if catchable else None
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if catchable:
        signal.signal(number, handler)
