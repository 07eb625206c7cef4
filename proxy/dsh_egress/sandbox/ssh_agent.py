"""Signs for the command with SSH keys that it cannot read.

OpenSSH's own agent holds the keys. It is started outside, when first needed. The command talks to a relay that
passes only requests to list keys and to sign: others could make an agent load a library, outside the confinement.
"""

import asyncio
import contextlib
import os
import signal
import sys

from dsh_egress.sandbox.ssh_socket import SshSocket, short_path

_FAILURE, _LIST, _KEYS, _SIGN, _EXTENSION = 5, 11, 12, 13, 27  # draft-ietf-sshm-ssh-agent
_SESSION_BIND = b"session-bind@openssh.com"
_LONGEST_MESSAGE = 256 * 1024
_START_SECONDS = 20
# Not the user's PATH, which may lead to a directory that a command has written to.
_SYSTEM_PATH = "/usr/bin:/bin:/usr/local/bin:/run/current-system/sw/bin"
# ssh-agent ends when its command does, and that ends with our end of its standard input.
_LOAD_AND_WAIT = 'ssh-add -q -- "$@" </dev/null; echo "$SSH_AGENT_PID"; read _'
_SOCKET = "openssh-agent"

type Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class SshAgent:
    def __init__(self, ssh: SshSocket) -> None:
        """The user's own agent is asked too, if it is shared."""
        self._keys, self._directory = ssh.keys, ssh.directory.path
        self._agents = [short_path(ssh.directory, _SOCKET)]
        if (
            users_agent := ssh.users_agent
        ):  # held open, since the command may be able to point its path at another socket
            is_linux = sys.platform == "linux"
            self._agents.append(f"/proc/self/fd/{os.open(users_agent, os.O_PATH)}" if is_linux else str(users_agent))
        self._started: asyncio.Task[None] | None = None
        self._pid = 0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._started = self._started or asyncio.create_task(self._start())
        agents: list[Streams] = []
        try:
            await asyncio.shield(self._started)
            for path in self._agents:
                with contextlib.suppress(OSError):
                    agents.append(await asyncio.open_unix_connection(path))
            while True:
                _send(writer, await _answer(await _receive(reader), agents))
                await writer.drain()
        except (OSError, EOFError):
            pass
        finally:
            for _, stream in (*agents, (reader, writer)):
                stream.close()

    def stop(self) -> None:
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGTERM)

    async def _start(self) -> None:
        """A key with a passphrase is left out, since there is nobody to ask for it."""
        self._process = await asyncio.create_subprocess_exec(
            *("ssh-agent", "-a", _SOCKET, "sh", "-c", _LOAD_AND_WAIT, "sh", *map(str, self._keys)),
            cwd=self._directory,
            env={"PATH": _SYSTEM_PATH, "SSH_ASKPASS_REQUIRE": "never"},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
        if self._process.stdout:
            self._pid = int((await asyncio.wait_for(self._process.stdout.readline(), _START_SECONDS)).strip() or 0)


async def _answer(request: bytes, agents: list[Streams]) -> bytes:
    kind = request[0]
    if kind == _LIST:
        lists = [reply for agent in agents if (reply := await _ask(agent, request))[0] == _KEYS]
        count = sum(int.from_bytes(reply[1:5]) for reply in lists)
        return bytes([_KEYS]) + count.to_bytes(4) + b"".join(reply[5:] for reply in lists)
    if kind == _SIGN:
        for agent in agents:
            if (reply := await _ask(agent, request))[0] != _FAILURE:
                return reply
    if kind == _EXTENSION and request[1:].startswith(len(_SESSION_BIND).to_bytes(4) + _SESSION_BIND) and agents:
        return [await _ask(agent, request) for agent in agents][-1]
    return bytes([_FAILURE])


async def _ask(agent: Streams, request: bytes) -> bytes:
    reader, writer = agent
    _send(writer, request)
    return await _receive(reader)


async def _receive(reader: asyncio.StreamReader) -> bytes:
    size = int.from_bytes(await reader.readexactly(4))
    if not 0 < size <= _LONGEST_MESSAGE:
        raise EOFError
    return await reader.readexactly(size)


def _send(writer: asyncio.StreamWriter, message: bytes) -> None:
    writer.write(len(message).to_bytes(4) + message)
