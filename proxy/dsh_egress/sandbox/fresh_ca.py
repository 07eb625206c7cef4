"""The CA of one `run`, made on another core while the rest starts. Its key is only ever in memory."""

import contextlib
import os
from functools import cached_property

from dsh_egress.messages import UserError
from dsh_egress.processes import fork

_CERTIFICATE = b"-----BEGIN CERTIFICATE-----"


class FreshCa:
    def __init__(self) -> None:
        self._reader, writer = os.pipe()

        def make() -> None:
            from dsh_egress.net.authority import Authority

            os.write(writer, Authority.generate().with_key)

        self._pid = fork(make)
        os.close(writer)

    @cached_property
    def with_key(self) -> bytes:
        with open(self._reader, "rb") as pipe:
            pem = pipe.read()
        with contextlib.suppress(ChildProcessError):  # the caller may ignore SIGCHLD
            os.waitpid(self._pid, 0)
        if not pem:
            raise UserError("nothing was started, because no CA could be made")
        return pem

    @property
    def certificate(self) -> bytes:
        return self.with_key[self.with_key.index(_CERTIFICATE) :]
