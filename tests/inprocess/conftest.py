import os
import socket

import pytest
import trustme

from dsh_egress.config import sources
from dsh_egress.model import limits
from tests.e2e.lab.origin import Origin
from tests.inprocess import http2
from tests.inprocess.harness import World


@pytest.fixture(scope="session")
def origins_ca():
    return trustme.CA()


@pytest.fixture
def origin(origins_ca):
    listener = socket.create_server(("127.0.0.1", 0))
    server = Origin(origins_ca, [listener])
    server.port = listener.getsockname()[1]
    yield server
    server.close()


@pytest.fixture
def world(tmp_path, monkeypatch, origin, origins_ca):
    for name in set(os.environ) - {"PATH", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / ".config"))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "roots.pem"))
    monkeypatch.setattr(sources, "ORGANISATION_POLICY", tmp_path / "no-organisation.yaml")
    monkeypatch.setattr(limits, "SPARE_HOSTS", 0)
    monkeypatch.chdir(tmp_path)
    origins_ca.cert_pem.write_to_path(tmp_path / "roots.pem")
    made = World(tmp_path, origin, monkeypatch)
    yield made
    made.close()


@pytest.fixture
def h2_origin(world, origins_ca):
    world.origin = http2.Origin(origins_ca)
    yield world.origin
    world.origin.close()
