"""The user's side of approvals: the commands, the console's page, and a desktop."""

import contextlib
import json
import subprocess
import urllib.request

from tests.e2e.lab import services
from tests.e2e.lab.client import eventually
from tests.planted import b64, plant, value

GIT = "git -c user.name=me -c user.email=me@example.test -c credential.helper=store"


def listed(account, state):
    lines = map(json.loads, account.cli("approvals", "list", "--json").stdout.splitlines())
    return [line for line in lines if line["state"] == state]


def question(account):
    return eventually(lambda: listed(account, "pending"))[0]


def make_repositories(account, served_from, origin):
    """The workspace becomes a repository, and git.test serves two more that need the user's login."""
    plant(account.home)
    for name in ("app", "other"):
        subprocess.run(["git", "init", "-q", "--bare", served_from / f"acme/{name}.git"], check=True)
    origin.routes["/acme/*"] = services.with_login(services.git_http(served_from), "Basic " + b64(f"me:{value('git')}"))
    account.call("sh", "-c", f"git init -q; head -c 3000000 /dev/urandom > big; git add .; {GIT} commit -qm one")


def push(name, branch="main"):
    return f"{GIT} push -q https://git.test/acme/{name}.git HEAD:refs/heads/{branch}"


class Console:
    def __init__(self, account, *flags):
        self.process = account.spawn(
            *account.program, "console", *flags, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
        self.url = self.process.stdout.readline().strip()
        self.origin, _, self.token = self.url.partition("/#")

    def status(self, path, **headers):
        request = urllib.request.Request(
            self.origin + path, headers={"Authorization": f"Bearer {self.token}"} | headers
        )
        try:
            with contextlib.closing(urllib.request.urlopen(request)) as reply:
                return reply.status
        except urllib.error.HTTPError as error:
            return error.code
