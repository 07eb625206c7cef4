"""macOS cannot be run here. What can be shown is that a profile which does not confine is never trusted."""

import json

import pytest

from tests.planted import PLANTED, plant, value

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


def test_profile_denies_the_stores_and_trustd_and_tools_are_pointed_at_copies(user):
    plant(user.home)
    record = "import json, sys; json.dump(sys.argv, open(sys.argv[0] + '.json', 'w'))"
    user.write(
        "sandbox-exec", f"#!/usr/bin/env python\n{record}\nimport os; os.system('cat $NETRC $DSH_HOME/.cred*')", 0o755
    )
    out = user.call("python", "-c", AS_MACOS).stdout
    words = json.loads((user.home / "sandbox-exec.json").read_text())
    profile, paths = words[words.index("-p") + 1], dict(word.split("=", 1) for word in words if word.startswith("P"))
    denied = [
        path
        for name, path in paths.items()
        if f'(deny file-read* file-write* file-link (subpath (param "{name}")))' in profile
    ]
    assert [file for file, _, _ in PLANTED.values() if not str(user.home / file).startswith(tuple(denied))] == []
    assert '(deny mach-lookup (global-name "com.apple.trustd.agent"))' in profile
    assert "ACME_KEY: dsh-egress-" in out
    assert value("netrc") not in out
