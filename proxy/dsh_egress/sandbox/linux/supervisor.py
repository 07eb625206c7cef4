"""The event loop of the process that owns the namespaces. If it raises, the command is killed."""

import contextlib
import os
import resource
import select
import signal
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from dsh_egress.messages import say
from dsh_egress.sandbox.linux import host_sockets, inotify, kernel
from dsh_egress.sandbox.linux.connect_supervisor import ConnectSupervisor
from dsh_egress.sandbox.linux.masks import Inside, Masks
from dsh_egress.sandbox.linux.moves import Moves
from dsh_egress.sandbox.linux.network import Namespace

_ROUND_SECONDS = 0.5  # for what gives no event: the host's new sockets, and whatever inotify has missed
_SETTLE_SECONDS = 0.02  # so that a draft has its final name before it is looked at
_RETRY_SECONDS = 0.005


@dataclass
class Supervisor:
    init: int
    channel: socket.socket
    networks: tuple[Namespace, Namespace]
    inside: Inside
    events: inotify.Inotify
    masks: Masks
    moves: Moves
    connections: ConnectSupervisor | None
    socket_table: int
    shared_sockets: list[Path]
    _refresh_at: float | None = None

    def run(self) -> None:
        """Until the command has ended."""
        if not self.connections:
            say("this kernel cannot supervise connections, so a new Unix socket of the host's is open for up to 1 s")
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        for path in self.moves.paths:
            for directory in path.parents:
                self.events.watch(directory, inotify.CHANGED)
        self.moves.follow(self.masks.guarded)
        try:
            self._loop()
        finally:
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                if os.waitpid(self.init, os.WNOHANG)[0] == 0:
                    os.kill(self.init, signal.SIGKILL)
                    os.waitpid(self.init, 0)
            self.moves.restore(lambda path: kernel.unmount_all(self.inside.path(path)))
            self.moves.note_moved_stores()

    def _loop(self) -> None:
        wakeups, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        handlers = {self.events.fileno(): self._on_events, self.channel.fileno(): self._make_socket}
        if self.connections:
            handlers[self.connections.fileno()] = self.connections.answer
        self._poll = select.poll()
        for descriptor in (wakeups, *handlers):
            self._poll.register(descriptor, select.POLLIN)
        round_at = time.monotonic() + _ROUND_SECONDS
        while os.waitpid(self.init, os.WNOHANG)[0] == 0 and not self._stopped_for_a_move():
            seconds = min(round_at, self._refresh_at or round_at) - time.monotonic()
            if self.connections and self.connections.waiting:
                self.connections.retry()
                seconds = min(seconds, _RETRY_SECONDS)
            for descriptor, event in self._poll.poll(max(0, seconds) * 1000):
                if descriptor == wakeups:
                    os.read(wakeups, 256)
                elif event & select.POLLIN:
                    handlers[descriptor]()
                else:
                    self._poll.unregister(descriptor)
            if self._refresh_at and time.monotonic() >= self._refresh_at:
                self._refresh_at = None
                self.masks.refresh()
                self.moves.follow(self.masks.guarded)
            if time.monotonic() >= round_at:
                round_at = time.monotonic() + _ROUND_SECONDS
                self._round()

    def _stopped_for_a_move(self) -> bool:
        if displaced := self.moves.displaced():
            say(f"the command is stopped, because {displaced[0]} is no longer protected")
        return bool(displaced)

    def _on_events(self) -> None:
        for path, mask in self.events.read():
            if path and mask & inotify.OPENED:
                self.masks.opened(path)
            elif path is None or self.masks.concerns(path):
                self.masks.remount()
                if path and self.masks.is_new_store(path):
                    self.masks.refresh()
                self._refresh_at = self._refresh_at or time.monotonic() + _SETTLE_SECONDS

    def _round(self) -> None:
        self.masks.remount()
        self.moves.note_moved_stores()
        found = host_sockets.find_new(self.socket_table, datagrams_only=self.connections is not None)
        for path in found - set(self.shared_sockets):
            with contextlib.suppress(OSError):  # it is hidden already, or has closed
                if os.path.samestat(self.inside.path(path).lstat(), path.lstat()):
                    kernel.bind(self.inside.path(Path(os.devnull)), self.inside.path(path))

    def _make_socket(self) -> None:
        with contextlib.suppress(ConnectionError):
            if not (request := self.channel.recv(3)):
                self._poll.unregister(self.channel)
                return
            at_gateway, family, kind = request
            try:
                made = self.networks[at_gateway].make_socket(family, kind)
            except OSError:
                self.channel.send(b"-")
                return
            with made:
                socket.send_fds(self.channel, [b"+"], [made.fileno()])
