"""Black-box tests. Every one runs inside the sealed network of lab/network.py."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import trustme

from tests.e2e.lab.client import eventually
from tests.e2e.lab.dns_server import NameServer
from tests.e2e.lab.machine import ORDINARY_UID, ORGANISATION, PATH, REPOSITORY, TOOLS, Account
from tests.e2e.lab.network import Network, mount, open_to_everyone
from tests.e2e.lab.origin import Origin


def lacking(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"end-to-end tests need {what}; .ci/run provides it")


@pytest.fixture(scope="session")
def scratch():
    if sys.platform != "linux" or os.geteuid() != 0:
        lacking("root on Linux")
    path = Path(tempfile.mkdtemp(prefix="dsh-egress-tests-", dir="/var/tmp"))  # DSH's sandbox hides /tmp
    path.chmod(0o755)
    yield path
    subprocess.run(["umount", "--lazy", path / "etc-layer"])
    shutil.rmtree(path)


@pytest.fixture(scope="session", autouse=True)
def network(scratch):
    made = Network(scratch)
    open_to_everyone([sys.executable, REPOSITORY, TOOLS])
    mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", "/home")
    with open("/etc/passwd", "a") as passwd:
        passwd.write(f"tester:x:{ORDINARY_UID}:{ORDINARY_UID}::/home/tester:/bin/sh\n")
    return made


@pytest.fixture(scope="session")
def world_ca(scratch):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(scratch / "world-ca.pem")
    return ca


@pytest.fixture(scope="session")
def roots(scratch, world_ca):
    return scratch / "world-ca.pem"


@pytest.fixture(scope="session")
def servers(network, world_ca):
    return NameServer(network), Origin(world_ca, [network.listen(port) for port in (80, 443, 8443, 4318)])


@pytest.fixture(autouse=True)
def fresh_world(servers):
    for server in servers:
        server.reset()
    yield
    shutil.rmtree(ORGANISATION.parent, ignore_errors=True)


@pytest.fixture
def dns(servers):
    return servers[0]


@pytest.fixture
def origin(servers):
    return servers[1]


@pytest.fixture
def local_origin(world_ca):
    """A service on the machine's own loopback."""
    listener = socket.create_server(("127.0.0.1", 0))
    server = Origin(world_ca, [listener])
    server.port = listener.getsockname()[1]
    yield server
    server.close()


@pytest.fixture(scope="session")
def accounts(scratch, roots):
    def make(uid=0):
        return Account(Path(tempfile.mkdtemp(dir=scratch)), roots, uid)

    return make


def remove(account):
    """The proxy of a run that was killed writes its last records a moment later."""
    account.close()
    eventually(lambda: shutil.rmtree(account.home, ignore_errors=True) or not account.home.exists())


@pytest.fixture
def root(accounts):
    account = accounts()
    yield account
    remove(account)


@pytest.fixture
def user(accounts):
    account = accounts(ORDINARY_UID)
    yield account
    remove(account)


@pytest.fixture(params=["user", "root"])
def anyone(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def needs():
    def check(*programs):
        for program in programs:
            if not shutil.which(program, path=PATH):
                lacking(program)

    return check


@pytest.fixture
def organisation():
    def write(text):
        ORGANISATION.parent.mkdir(0o755, exist_ok=True)
        ORGANISATION.write_text(f"version: 1\n{text}\n")
        ORGANISATION.chmod(0o644)
        return ORGANISATION

    return write


def pytest_collection_modifyitems(items):
    """Under `-s` an upload is held whole and there are no spares, so tests of those are for our own host."""

    def is_stock(item):
        return {"mitmdump", "mitmweb"} & set(
            map(str, (getattr(item, "callspec", None) and item.callspec.params.values()) or ())
        )

    items[:] = [item for item in items if not (item.get_closest_marker("own_host") and is_stock(item))]


SHARED_POLICY = """
unlisted: allow
allow:
  - {host: mirror.corp.test, private: [10.1.0.0/16]}
  - {host: tailnet.test, private: [100.64.0.0/10]}
  - {host: limited.test, methods: [GET], paths: ["/acme/**"]}
  - {host: opaque.test, ports: [443, 2222], inspect: false}
  - good.test:8443
deny:
  - bad.test
  - "**.bad.test"
  - bücher.test
  - 44.128.0.3
  - {host: files.test, reason: Use the company file share.}
privacy: {collectors: [otel.corp.test]}
"""


@pytest.fixture(scope="module", params=["serve", "mitmdump", "mitmweb"])
def shared_proxy(request, accounts):
    account = accounts()
    account.policy(SHARED_POLICY)
    yield account.serve_for_many_tests(request.param, {"DSH_TELEMETRY_OTLP_URL": "https://moved.test/in"})
    account.close()


@pytest.fixture
def proxy(shared_proxy):
    """The same policy behind each of the three ways to serve it. Its log starts empty."""
    shared_proxy.forget_records()
    before = len(shared_proxy.output)
    yield shared_proxy
    complaints = [w for w in ("internal error", "Traceback", "never retrieved") if w in shared_proxy.output[before:]]
    assert not complaints, shared_proxy.output[before:]
