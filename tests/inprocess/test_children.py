"""A large body is parsed in a child process. If that never answers, nothing is forwarded."""

import os
import signal
import time

import pytest

from dsh_egress.model import limits

MODEL = "https://api.deepseek.com/chat/completions"
LARGE = b'{"dsh_a":1,"messages":"%s"}' % (b"x" * 3 * limits.MIB)


@pytest.mark.parametrize("fate", ["hangs", "is killed"])
def test_child_that_never_answers_fails_only_its_own_request(world, origin, monkeypatch, fate):
    parent = os.getpid()

    def strip_extensions(_):
        assert os.getpid() != parent
        time.sleep(60) if fate == "hangs" else os.kill(os.getpid(), signal.SIGKILL)

    proxy = world.start("")
    with monkeypatch.context() as broken:
        broken.setattr(limits, "CHILD_SECONDS", 1)
        broken.setattr("dsh_egress.addons.identity.strip_extensions", strip_extensions)
        assert (proxy.post(MODEL, LARGE).reason, origin.requests) == ("internal_error", [])
    assert proxy.post(MODEL, LARGE).status == 200
