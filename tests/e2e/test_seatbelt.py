"""macOS cannot be run here. What can be shown is that a profile which does not confine is never trusted."""

import pytest

AS_MACOS = """
import os, sys
from dsh_egress.sandbox import fresh_ca
from dsh_egress.sandbox import run
from dsh_egress.sandbox import seatbelt
from dsh_egress.config.settings import load_settings
seatbelt.SANDBOX_EXEC = os.path.expanduser("~/sandbox-exec")
settings = load_settings({})
sys.platform = "darwin"
run.run(settings, ["echo", "started"], fresh_ca.FreshCa())
"""


@pytest.mark.parametrize(
    ("stand_in", "told"),
    [
        ('while [ "$1" != -p ]; do shift; done; shift 2; exec "$@"', "a direct connection was not blocked"),
        ("echo 'profile does not parse' >&2; exit 65", "profile does not parse"),
    ],
)
def test_nothing_starts_unless_the_profile_proves_itself(user, stand_in, told):
    user.write("sandbox-exec", f"#!/bin/sh\n{stand_in}", 0o755)
    result = user.call("python", "-c", AS_MACOS)
    assert (result.stdout, "nothing was started" in result.stderr, told in result.stderr) == ("", True, True)
